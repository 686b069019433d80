"""What speed.py times. Each function runs in a process of its own, and returns seconds a step and peak memory."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from lib.launching.scripts import scratch_folder
from lib.timing.workload import END_OF_TEXT, RESPONSE_LENGTH, Stopwatch, Workload, as_text
from lm_human_preference_details import train_policy_accelerate as policy
from lm_human_preference_details import train_reward_accelerate as reward
from lm_human_preference_details.lib import runs

MANY_STEPS = 100  # times the timed ones, so that no contestant reaches its end


def run_ours(
    trainer: Any, workload: Workload, watch: Stopwatch, records: list[dict[str, Any]], **options: Any
) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(dir=workload.folder))
    source = str(folder / "data.jsonl")
    options |= {"label_dataset": source} if trainer is reward else {}
    options |= {"base_model": str(workload.folder / "base"), "run_dir": str(folder), "tf32": workload.tf32}
    task = trainer.Task(source, response_length=workload.response_length, stop_at_eos=workload.replies_end)
    args = trainer.Args(**options, compile=workload.compile, task=replace(task, truncate_token=13))
    watch.time_phase("forward and backward", trainer, "backward_loss")
    watch.time_phase("adam", trainer, "adam_step")
    runs.Run.end_step = watch.lap  # type: ignore[method-assign]
    with contextlib.redirect_stdout(io.StringIO()):
        runs.write_records(source, records)
        return watch.run(lambda: trainer.train(args))


def force_ends(lengths: list[int]) -> None:
    """Make the sampler draw end-of-text as each reply's last token."""

    def noise_with_ends(*args: Any, noise: Any = policy.gumbel_noise) -> torch.Tensor:
        drawn = noise(*args)
        for part, index in enumerate(divmod(END_OF_TEXT, drawn.shape[-1])):
            drawn[range(len(lengths)), [length - 1 for length in lengths], part, index] = 1e6
        return drawn

    policy.gumbel_noise = noise_with_ends  # type: ignore[assignment]


def our_ppo(workload: Workload) -> dict[str, Any]:
    watch = Stopwatch(workload)
    B = workload.batch_size
    if workload.replies_end:
        force_ends(workload.reply_lengths())
    watch.time_phase("sampling and reference", policy, "collect_rollout")
    watch.time_phase("of which sampling", policy, "sample_responses")
    watch.time_phase("scoring", policy, "score_responses")
    ppo = policy.PPO(
        batch_size=B,
        num_shards=1,
        micro_batch_size=workload.micro_batch_size,
        noptepochs=workload.epochs,
        whiten_rewards=B >= 8,
    )
    rewards = policy.Rewards(trained_model=str(workload.folder / "reward"))
    return run_ours(
        policy, workload, watch, [{"text": as_text(q)} for q in workload.queries()], ppo=ppo, rewards=rewards
    )


def label_records(workload: Workload) -> list[dict[str, Any]]:
    return [
        {
            "query": as_text(query),
            **{f"sample{n}": as_text(sample) for n, sample in enumerate(samples)},
            "best": 0,
            "exact_spaces": True,  # Each character is a token, and none is a space.
        }
        for query, samples in workload.labels()
    ]


def our_reward(workload: Workload) -> dict[str, Any]:
    labels = label_records(workload)
    reward.shuffled = lambda n, *key: reward.np.arange(n)  # so that every step has the same labels as the others'
    options = {"batch_size": len(labels), "normalize_samples": 0, "labels": reward.Labels(max_train=None)}
    return run_ours(reward, workload, Stopwatch(workload), labels * (workload.repeats + 2), **options)


def run_small(script: Any, args: Any, workload: Workload, records: list[dict[str, Any]]) -> dict[str, Any]:
    """A small script's own `train()`. A step ends when it is logged."""
    watch = Stopwatch(replace(workload, bf16=False, tf32=False))
    folder = Path(tempfile.mkdtemp(dir=workload.folder))
    args.base_model = str(workload.folder / "base")
    args.run_dir = str(folder)
    script.log = watch.lap
    args.task.query_dataset = args.label_dataset = str(folder / "data.jsonl")
    args.task.truncate_token = 13
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()), scratch_folder():
        runs.write_records(args.label_dataset, records)
        return watch.run(lambda: script.train(args))


def small_ppo(workload: Workload) -> dict[str, Any]:
    from lm_human_preference_details import train_policy

    B = workload.batch_size
    size = workload.micro_batch_size
    ppo = train_policy.PPO(batch_size=B, micro_batch_size=size, noptepochs=workload.epochs, whiten_rewards=B >= 8)
    args = train_policy.Args(ppo=ppo, rewards=train_policy.Rewards(str(workload.folder / "reward")))
    return run_small(train_policy, args, workload, [{"text": as_text(query)} for query in workload.queries()])


def small_reward(workload: Workload) -> dict[str, Any]:
    from lm_human_preference_details import train_reward

    records = [label | {"text": label["query"]} for label in label_records(workload)] * (workload.repeats + 2)
    labels = train_reward.Labels(len(records))
    args = train_reward.Args(labels=labels, batch_size=workload.num_labels, normalize_samples=0)
    return run_small(train_reward, args, workload, records)


def plain_reward(workload: Workload) -> dict[str, Any]:
    """The obvious way, which the 2023 port took: for each sample a full pass, padded to 64 + 24 tokens, with logits."""
    watch = Stopwatch(workload)
    accelerator = Accelerator()
    device = accelerator.device
    labels = workload.labels()
    lm = AutoModelForCausalLM.from_pretrained(workload.folder / "base", dtype=torch.float32).to(device).eval()
    head = torch.nn.Linear(lm.config.n_embd, 1, device=device)
    optimizer = torch.optim.Adam([*lm.parameters(), *head.parameters()], lr=5e-5, eps=1e-5)

    def rewards(n: int) -> torch.Tensor:
        tokens = torch.tensor(
            [[-1] * (64 - len(query)) + query + samples[n] for query, samples in labels], device=device
        )
        mask = (tokens >= 0).long()
        with accelerator.autocast():
            output = lm(
                input_ids=tokens * mask,
                attention_mask=mask,
                position_ids=mask.cumsum(1) - mask,
                output_hidden_states=True,
            )
        return head(output.hidden_states[-1][:, -1].float())

    def train() -> None:
        while True:
            logits = torch.cat([rewards(n) for n in range(workload.num_samples)], 1)
            F.cross_entropy(logits, torch.zeros(len(labels), dtype=torch.long, device=device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            watch.lap()

    return watch.run(train)


def trl_settings(workload: Workload) -> dict[str, Any]:
    """Its defaults would add bf16 and gradient checkpointing; the latter would slow it."""
    return {
        "output_dir": tempfile.mkdtemp(dir=workload.folder),
        "bf16": workload.bf16,
        "gradient_checkpointing": False,
        "use_cpu": not torch.accelerator.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def trl_parts(workload: Workload, watch: Stopwatch) -> dict[str, Any]:
    class Lap(TrainerCallback):
        on_step_end = watch.lap

    tokenizer = AutoTokenizer.from_pretrained(workload.folder / "base", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return {"processing_class": tokenizer, "callbacks": [Lap()]}


def classifier(workload: Workload) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(workload.folder / "reward", pad_token_id=END_OF_TEXT)


def trl_ppo(workload: Workload) -> dict[str, Any]:
    watch = Stopwatch(workload)
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    config = PPOConfig(
        **trl_settings(workload),
        per_device_train_batch_size=workload.micro_batch_size,
        gradient_accumulation_steps=workload.batch_size // workload.micro_batch_size,
        total_episodes=MANY_STEPS * workload.repeats * workload.batch_size,
        num_ppo_epochs=workload.epochs,
        response_length=RESPONSE_LENGTH,
        temperature=0.7,
        learning_rate=1e-5,
        whiten_rewards=workload.batch_size >= 8,
        num_sample_generations=0,
        local_rollout_forward_batch_size=4 * workload.micro_batch_size,  # our sampling batch
    )
    queries = Dataset.from_dict({"input_ids": workload.queries()})
    models = {name: AutoModelForCausalLM.from_pretrained(workload.folder / "base") for name in ("model", "ref_model")}
    models |= {name: classifier(workload) for name in ("reward_model", "value_model")}
    trainer = PPOTrainer(config, **models, **trl_parts(workload, watch), train_dataset=queries, eval_dataset=queries)
    with contextlib.redirect_stdout(io.StringIO()):
        return watch.run(trainer.train)


def trl_reward(workload: Workload) -> dict[str, Any]:
    watch = Stopwatch(workload)
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    pairs = [
        {"chosen_ids": query + samples[0], "rejected_ids": query + samples[1]} for query, samples in workload.labels()
    ]
    config = RewardConfig(
        **trl_settings(workload),
        per_device_train_batch_size=len(pairs),
        max_steps=MANY_STEPS * workload.repeats,
        max_grad_norm=0,
    )
    trainer = RewardTrainer(
        classifier(workload), config, train_dataset=Dataset.from_list(pairs), **trl_parts(workload, watch)
    )
    with contextlib.redirect_stdout(io.StringIO()):
        return watch.run(trainer.train)
