"""Replays a recorded run of OpenAI's code through a trainer's own `train()`, and compares every number.

Replaced: the starting weights, the inputs and the random draws. Everything else is only watched.
As a script, `replay.py CASE FOLDER` is one of several processes that replay a case prepared in FOLDER.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toys import char_tokenizer, policy, read_jsonl, reward, write_jsonl
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

HEADS = ("value_head", "reward_head", "reward_gain", "reward_bias")


class Case:
    def __init__(self, path):
        self.path = Path(path)
        self.json = json.loads((self.path / "case.json").read_text())
        self.hparams, self.padding = self.json.get("hparams"), self.json["padding_token"]

    def weights(self, name):
        return load_file(self.path / f"{name}.safetensors")

    def text(self, ids):
        return "".join(chr(0x4E00 + id) for id in ids if id != self.padding)

    def check(self, what, actual, expected, kind=None):
        """Within the case's tolerance of that kind; with no kind, exactly."""
        actual, expected = (
            np.asarray(x.detach().cpu() if torch.is_tensor(x) else x, dtype=float) for x in (actual, expected)
        )
        assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, expected {expected.shape}"
        scale = {"stats": np.maximum(1, abs(expected)), "schedule": abs(expected)}.get(kind, 1)
        within = abs(actual - expected) <= (self.json["tolerances"][kind] if kind else 0) * scale
        assert (within | np.isnan(actual) & np.isnan(expected)).all(), (
            f"{what}: off by {abs(actual - expected).max():.3g}"
        )

    def check_stats(self, what, actual, expected):
        for name, value in expected.items():
            self.check(f"{what} {name}", actual[name], value, None if name.startswith("elapsed/") else "stats")

    def check_weights(self, actual, noisy=()):
        expected = self.weights("final")
        assert actual.keys() == expected.keys()
        for name, tensor in expected.items():
            if name.endswith("attn.c_attn.bias"):
                for part, kind in enumerate(("weights", "noise_weights", "weights")):
                    self.check(name, actual[name].chunk(3)[part], tensor.chunk(3)[part], kind)
            else:
                kind = "stats" if name in HEADS else "noise_weights" if name in noisy else "weights"
                self.check(name, actual[name], tensor, kind)


def whole_batch(ranks, name):
    """Rank r has rows r, r + W, r + 2W, ..."""
    return [row for rows in zip(*(rank[name] for rank in ranks), strict=True) for row in rows]


def noise_that_draws(responses, noise):
    responses, K = torch.tensor(responses, device=noise.device), noise.shape[-1]
    forced = 1e6 * torch.nn.functional.one_hot(torch.stack([responses // K, responses % K], -1), K)
    assert forced.shape == noise.shape
    return forced


def watch(patch, owner, name, keep=lambda args, result: result):
    calls, function = [], getattr(owner, name)

    def watched(*args, **kwargs):
        result = function(*args, **kwargs)
        calls.append(keep(args, result))
        return result

    patch.setattr(owner, name, watched)
    return calls


def prepare(case, folder):
    """Write the case's weights, queries and labels as the files that a user would give."""
    config = GPT2Config.from_pretrained(case.path)
    tokenizer = char_tokenizer(case.text(range(config.vocab_size)))

    def save(model, weights, name):
        model.transformer.load_state_dict({key: x for key, x in weights.items() if not key.startswith(HEADS)})
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    save(GPT2LMHeadModel(config), case.weights("initial"), "base")
    if case.json["kind"] == "ppo":
        rollouts, frozen = case.json["updates"], case.weights("reward_model")
        config.num_labels = 1
        config.score_offset = (frozen["reward_gain"] * frozen["reward_head.bias"] + frozen["reward_bias"]).item()
        classifier = GPT2ForSequenceClassification(config)
        classifier.score.weight.data = frozen["reward_gain"] * frozen["reward_head.weight"]
        save(classifier, frozen, "reward_model")
    else:
        rollouts = list(filter(None, (case.json["normalize_before"], case.json["normalize_after"])))
        labels = [
            {k: case.text(v) if isinstance(v, list) else v for k, v in label.items()} for label in case.json["labels"]
        ]
        write_jsonl(folder / "labels.jsonl", labels)
    queries = [query for rollout in rollouts for query in whole_batch(rollout["ranks"], "queries")]
    write_jsonl(folder / "queries.jsonl", [{"text": case.text(query)} for query in queries])


def common_args(case, trainer, folder):
    assert case.hparams["adam"] == {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-5}
    recorded = dict(case.hparams["task"])
    affixes = {name: case.text(recorded.pop(f"{name}_tokens")) for name in ("query_prefix", "query_suffix")}
    temperature = recorded.pop("policy")["temperature"]
    task = trainer.Task(query_dataset=str(folder / "queries.jsonl"), temperature=temperature, **affixes, **recorded)
    return {"base_model": str(folder / "base"), "run_dir": str(folder / "run"), "task": task}


def replay_ppo(case, folder, patch):
    updates, W, hparams = case.json["updates"], case.json["world_size"], case.hparams
    noise, initial = policy.gumbel_noise, case.weights("initial")

    def shuffled(n, *key):
        if key == ("queries",):
            return np.arange(n)
        *_, update, epoch, shard = key
        return np.array(updates[update]["ranks"][shard]["permutations"][epoch])

    def start_from_recorded_head(args, _):
        args[0].value_head.load_state_dict({name: initial[f"value_head.{name}"] for name in ("weight", "bias")})
        return args[0]

    patch.setattr(policy, "shuffled", shuffled)
    patch.setattr(
        policy,
        "gumbel_noise",
        lambda *a: noise_that_draws(whole_batch(updates[a[-1]]["ranks"], "responses"), noise(*a)),
    )
    models = watch(patch, policy.Policy, "__init__", start_from_recorded_head)
    names = (
        "collect_rollout",
        "truncate_responses",
        "score_responses",
        "shape_rewards",
        "backward_loss",
        "adapt_kl_coef",
    )
    seen = {name: watch(patch, policy, name) for name in names}
    unpenalized = watch(patch, policy.Scorer, "__call__")
    rates = watch(patch, policy, "adam_step", lambda args, _: args[0].param_groups[0]["lr"])

    adaptive = hparams["rewards"]["adaptive_kl"] or {"target": None, "horizon": 1}
    rewards = policy.Rewards(
        str(folder / "reward_model"), hparams["rewards"]["kl_coef"], adaptive["target"], adaptive["horizon"]
    )
    ppo = policy.PPO(**hparams["ppo"], num_shards=W, micro_batch_size=5, sampling_micro_batch_size=7)
    model_dir = policy.train(policy.Args(**common_args(case, policy, folder), rewards=rewards, ppo=ppo))

    logged, steps = read_jsonl(folder / "run/policy/metrics.jsonl"), ppo.noptepochs * ppo.nminibatches
    assert len(logged) == len(updates) and len(rates) == steps * len(updates)
    for u, update in enumerate(updates):
        rollout, truncated = seen["collect_rollout"][u], seen["truncate_responses"][u][0]
        tokens = {
            "responses": rollout.responses,
            "postprocessed_responses": truncated.masked_fill(truncated < 0, case.padding),
        }
        numbers = {name: getattr(rollout, name) for name in ("logprobs", "values", "ref_logprobs")}
        numbers |= {
            "unpenalized_scores": unpenalized[u],
            "scores": seen["score_responses"][u],
            "rewards": seen["shape_rewards"][u],
        }
        for name, actual in (tokens | numbers).items():
            case.check(
                f"update {u} {name}", actual, whole_batch(update["ranks"], name), None if name in tokens else "outputs"
            )
        its_steps = slice(u * steps, (u + 1) * steps)
        for r, rank in enumerate(update["ranks"]):
            actual = {
                name: [step[name][r].item() for step in seen["backward_loss"][its_steps]]
                for name in rank["minibatch_stats"]
            }
            case.check_stats(f"update {u} rank {r}", actual, rank["minibatch_stats"])
        case.check_stats(f"update {u}", logged[u], update["stats"])
        case.check(f"update {u} lr", rates[its_steps], [update["lr"]] * steps, "schedule")
        case.check(f"update {u} kl_coef", logged[u]["objective/kl_coef"], update["kl_coef"], "schedule")
        case.check(f"update {u} kl_coef_after", seen["adapt_kl_coef"][u], update["kl_coef_after"], "schedule")
    saved = GPT2LMHeadModel.from_pretrained(model_dir).transformer.state_dict()
    case.check_weights(saved | models[0].value_head.state_dict(prefix="value_head."))


def replay_reward(case, folder, patch):
    W, hparams, initial = case.json["world_size"], dict(case.hparams), case.weights("initial")
    noise, own_names = reward.gumbel_noise, {"head": "reward_head", "gain": "reward_gain", "bias": "reward_bias"}

    def recorded_name(name):
        first, dot, rest = name.partition(".")
        return own_names[first] + dot + rest if first in own_names else rest

    def recorded_noise(lm, B, R, seed, when, batch):
        responses = whole_batch(case.json[f"normalize_{when}"]["ranks"], "responses")
        return noise_that_draws(responses[batch * B : (batch + 1) * B], noise(lm, B, R, seed, when, batch))

    def start_from_recorded_head(args, _):
        args[0].load_state_dict({name: initial[recorded_name(name)] for name in args[0].state_dict()})
        return args[0]

    patch.setattr(
        reward, "shuffled", lambda n, *key: np.arange(n) if key == ("queries",) else np.array(case.json["permutation"])
    )
    patch.setattr(reward, "gumbel_noise", recorded_noise)
    models = watch(patch, reward.RewardModel, "__init__", start_from_recorded_head)
    raw_rewards = watch(patch, reward, "sample_rewards")
    scalings = watch(
        patch, reward, "normalize", lambda args, _: (args[0].gain.item(), args[0].bias.item(), args[2:] or (0, 1))
    )
    batches = watch(patch, reward, "backward_loss", lambda args, _: args[1])
    rates = watch(patch, reward, "adam_step", lambda args, _: args[0].param_groups[0]["lr"])

    labels = hparams["labels"]
    names = ("batch_size", "lr", "rollout_batch_size", "normalize_samples", "normalize_before", "normalize_after")
    options = {name: hparams[name] for name in names} | {"labels": reward.Labels(num_train=labels["num_train"])}
    options |= {"label_dataset": str(folder / "labels.jsonl"), "num_shards": W, "micro_batch_size": 3}
    model_dir = reward.train(reward.Args(**common_args(case, reward, folder), **options))

    recorded = list(filter(None, (case.json["normalize_before"], case.json["normalize_after"])))
    for expected, raw, (gain, bias, target) in zip(recorded, raw_rewards, scalings, strict=True):
        case.check("raw_rewards", raw[:, 0], whole_batch(expected["ranks"], "raw_rewards"), "outputs")
        actual = {"mean": raw.mean(), "std": raw.std(correction=0), "gain": gain, "bias": bias}
        actual |= {"target_mean": target[0], "target_std": target[1]}
        case.check_stats("normalisation", actual, {name: expected[name] for name in actual})
    logged = read_jsonl(folder / "run/reward/metrics.jsonl")
    for s, (step, line, batch, lr) in enumerate(zip(case.json["steps"], logged, batches, rates, strict=True)):
        for r, indices in enumerate(step["indices"]):
            assert [case.text(label.query) for label in batch[r::W]] == [
                case.text(case.json["labels"][i]["query"]) for i in indices
            ]
        line = {name: math.nan if value is None else value for name, value in line.items()}
        case.check_stats(f"step {s}", line, step["stats"] | {"gain": step["gain"], "bias": step["bias"]})
        case.check(f"step {s} lr", lr, step["lr"], "schedule")
    final = {recorded_name(name): tensor for name, tensor in models[0].state_dict().items()}
    saved = GPT2ForSequenceClassification.from_pretrained(model_dir).transformer.state_dict()
    saved["wte.weight"] = saved["wte.weight"][:-1]  # the saved model has a row for padding
    case.check_weights(
        final | saved, noisy=() if labels["type"] == "scalar_rating" else ("reward_head.bias", "ln_f.bias")
    )


def replay(case, folder):
    with pytest.MonkeyPatch.context() as patch:
        {"ppo": replay_ppo, "reward": replay_reward}[case.json["kind"]](case, folder, patch)


if __name__ == "__main__":
    replay(Case(sys.argv[1]), Path(sys.argv[2]))
    torch.distributed.destroy_process_group()
