# /// script
# requires-python = ">=3.11"
# dependencies = ["accelerate>=1.10", "datasets", "numpy", "torch>=2.6", "transformers>=5.24.1,<6", "tyro", "wandb"]
# ///
"""Stage 2 of Ziegler et al. 2019 (arXiv:1909.08593): fine-tune a language model by proximal policy optimisation (PPO).

The policy pi starts as a copy of the base model rho. It answers queries x with responses y, and is trained to raise
    reward(x, y) = r(x, y) - beta * log(pi(y | x) / rho(y | x))    (equation 2; r is the score of stage 1's model)
Read `train`, at the bottom, first. A "Detail" is a choice that the paper leaves out, numbered over both stages, and
cites [its place] in github.com/openai/lm-human-preferences. To run as that did: `accelerate launch --num_processes 8`.
For resuming, presets, chat templates, LoRA and other file layouts, give the same flags to train_policy_accelerate.py.
That script whitens (normalises) as 8 processes would, on any number; in this one, each process whitens its own share.
Shapes: B episodes, Q query, C context and R response tokens, T any tokens, D width, V vocabulary.
"""

import json
import math
import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
import tyro
import wandb
from accelerate import Accelerator, PartialState
from datasets import Dataset, Value, load_dataset
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase as Tokenizer


@dataclass
class Task:
    query_dataset: str = "bookcorpus/bookcorpus"  # a hub data set, a .txt with one a line, or JSON Lines with `text`
    query_length: int = 64  # tokens in a query, at most
    response_length: int = 24  # tokens in a response
    start_text: str | None = None  # a query starts after the first occurrence of this one token
    end_text: str | None = None  # a query ends on the last occurrence of this one token
    query_prefix: str = ""  # what the policy reads before each query
    query_suffix: str = ""  # what the policy reads after each query
    truncate_token: int | str | None = "."  # PPO scores a response up to this token: its text or its id
    truncate_after: int = 16  # the first index at which that token counts
    penalty_reward_value: float | None = -1.0  # the score of a response that has no such token
    temperature: float = 0.7  # divides the logits


@dataclass
class Rewards:
    trained_model: str | None = None  # the reward model's folder; None: reward/model in --run-dir
    kl_coef: float = 0.15  # beta, at the start
    kl_target: float | None = 6.0  # beta is steered toward this KL, in nats a response; None: beta is fixed
    kl_horizon: int = 10000  # over this many episodes, beta changes by about a fifth at most


@dataclass
class PPO:
    total_episodes: int = 1_000_000  # an episode is a query and its response
    batch_size: int = 512  # episodes in an update (one round of sampling, then training), over all processes
    micro_batch_size: int = 16  # episodes that a process holds in memory at once; it changes no mathematics
    nminibatches: int = 1  # slices of a batch; each gives one step of the optimiser
    noptepochs: int = 4  # epochs: passes over each batch
    lr: float = 1e-5  # the learning rate of the first update
    vf_coef: float = 0.1  # the weight of the value loss
    cliprange: float = 0.2  # in one update, a token's probability is pushed by no more than this share of itself
    cliprange_value: float = 0.2  # and a value by no more than this
    gamma: float = 1.0  # a reward that comes k tokens later counts gamma^k times
    lam: float = 0.95  # lambda. At 1, a token is judged by the rewards that follow it; at 0, by the next value
    whiten_rewards: bool = True  # scale the rewards of each minibatch to variance 1


@dataclass
class Args:
    base_model: str = "openai-community/gpt2"  # a hub id or a folder
    run_dir: str = field(default_factory=lambda: time.strftime("runs/%Y%m%d-%H%M%S"))  # where results go
    seed: int = 1
    track: bool = False  # log to Weights & Biases
    task: Task = field(default_factory=Task)
    rewards: Rewards = field(default_factory=Rewards)
    ppo: PPO = field(default_factory=PPO)


# ---- Queries, sampling and Adam ----
PAD = -1  # no vocabulary has this id, so no real token, not even end-of-text, can pass for padding


def pad_left(rows: list[list[int]]) -> Tensor:
    width = max(len(row) for row in rows)
    return torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=PartialState().device)


def make_query(tokens: list[int], length: int, start_token: int | None, end_token: int | None) -> list[int]:
    # Detail 1: drop all up to the start token, cut to length, then back to the end token. [datasets.py:49]
    if start_token in tokens:
        tokens = tokens[tokens.index(start_token) + 1 :] or tokens  # if nothing follows it, the text stays whole
    elif start_token is not None:
        return []  # the text is skipped
    tokens = tokens[:length]
    while end_token is not None and tokens and tokens[-1] != end_token:
        tokens = tokens[:-1]
    return tokens


def query_stream(task: Task, tokenizer: Tokenizer) -> Iterator[list[int]]:
    texts = load_data(task.query_dataset)  # they stay on disk, and each is read when its turn comes
    column = next((name for name in ("text", "post", "article") if texts.features.get(name) == Value("string")), None)
    require(column, f"{task.query_dataset} needs a field `text` that holds text; it has {texts.features}.")
    trimming = task.query_length, token_id(tokenizer, task.start_text), token_id(tokenizer, task.end_text)
    # Detail 2: one order whatever the seed, so that all runs answer the same queries. [datasets.py:33-36]
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0), dtype=torch.int32).numpy()
    queries = (make_query(encode(tokenizer, texts[int(i)][column] or ""), *trimming) for i in cycle(order))
    first = list(islice(queries, 1000))
    require(any(first), f"no text of {task.query_dataset} gives a query. See --task.start-text and --task.end-text.")
    PartialState().print(f"Of the first 1,000 texts, {first.count([])} give no query and are skipped.")
    return filter(None, chain(first, queries))


def next_batch(stream: Iterator[list[int]], size: int, task: Task, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """This process's share of `size` queries (B, Q), and the contexts (B, C) in which the policy reads them."""
    queries = list(islice(stream, size))[PartialState().process_index :: PartialState().num_processes]
    # Detail 3: only the policy reads prefix and suffix ("TL;DR:"); labels have none. [lm_tasks.py:73-79]
    prefix, suffix = encode(tokenizer, task.query_prefix), encode(tokenizer, task.query_suffix)
    return pad_left(queries), pad_left([prefix + query + suffix for query in queries])


def hidden_states(transformer: nn.Module, tokens: Tensor, cache: hf.DynamicCache | None = None) -> Tensor:
    """The transformer's output for each token that the `cache` does not hold yet. (B, T) -> (B, T - cached, D)"""
    # Detail 5: padding is masked and takes up no position, so it changes no result. [model.py:265-300]
    mask = tokens != PAD
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # how many real tokens come before each real token
    cached = 0 if cache is None else cache.get_seq_length()
    ids = tokens[:, cached:].clamp(min=0)  # PAD has no embedding; being masked, it may borrow that of token 0
    return transformer(ids, attention_mask=mask, position_ids=positions[:, cached:], cache=cache)[0]


@torch.no_grad()
def sample_responses(lm: hf.PreTrainedModel, contexts: Tensor, length: int, temperature: float) -> Tensor:
    """Continue each context by `length` tokens. (B, C) -> (B, R)"""
    tokens, cache = contexts, hf.DynamicCache()
    # Detail 7: always R tokens from the full softmax, with no top-k and no stop. [language/sample.py:58]
    for _ in range(length):
        logits = lm.get_output_embeddings()(hidden_states(lm.base_model, tokens, cache)[:, -1])  # (B, V)
        token = torch.multinomial((logits / temperature).softmax(-1), 1)  # (B, 1)
        tokens = torch.cat([tokens, token], 1)
    return tokens[:, -length:]


def adam_step(optimizer: torch.optim.Optimizer, lr: float, t: int) -> None:
    """Take the run's step number t = 1, 2, ... at rate `lr`, and clear the gradients. No clipping or weight decay."""
    # Detail 8: with v the running mean of gradient^2 and c = sqrt(1 - 0.999^t), PyTorch divides by sqrt(v) / c + eps.
    # TensorFlow divides by (sqrt(v) + eps) / c, which damps the first steps. So we give PyTorch eps / c. [core.py:627]
    optimizer.param_groups[0].update(lr=lr, eps=1e-5 / math.sqrt(1 - 0.999**t))
    optimizer.step()
    optimizer.zero_grad()


# ---- 1. Answer a batch of queries ----
class Policy(nn.Module):
    def __init__(self, lm: Any, temperature: float) -> None:
        super().__init__()
        self.lm, self.temperature = lm, temperature
        # Detail 17: a value forecasts the reward still to come in an episode. It starts at zero. [model.py:368]
        self.value_head = nn.Linear(lm.config.hidden_size, 1, device=lm.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, contexts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each response token's log-probability, and the entropy and value just before it. All are (B, R)."""
        hidden = hidden_states(self.lm.base_model, torch.cat([contexts, responses], 1))  # (B, C + R, D)
        hidden = hidden[:, contexts.shape[1] - 1 : -1]  # (B, R, D); the state at position t predicts token t + 1
        # Detail 6: the temperature is part of the policy, and of rho, not only of sampling. [policy.py:121]
        all_logprobs = (self.lm.get_output_embeddings()(hidden) / self.temperature).log_softmax(2)  # (B, R, V)
        logprobs = all_logprobs.gather(2, responses[:, :, None]).squeeze(2)
        # Detail 18: policy and value share the transformer, and the value loss trains it too. [policy.py:26]
        return logprobs, -(all_logprobs.exp() * all_logprobs).sum(2), self.value_head(hidden).squeeze(2)


class Rollout(NamedTuple):  # a batch of episodes, as they were before the policy learned from them
    contexts: Tensor  # (B, C)
    responses: Tensor  # (B, R), like all below
    logprobs: Tensor  # under pi
    ref_logprobs: Tensor  # under rho
    values: Tensor


@torch.no_grad()
def collect_rollout(policy: Policy, ref_policy: Policy, contexts: Tensor, args: Args) -> Rollout:
    parts = []
    for context in contexts.split(args.ppo.micro_batch_size):
        responses = sample_responses(policy.lm, context, args.task.response_length, policy.temperature)
        logprobs, _, values = policy(context, responses)
        parts.append((context, responses, logprobs, ref_policy(context, responses)[0], values))
    return Rollout(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


# ---- 2. Score the answers, and turn scores into rewards ----
def truncate_responses(responses: Tensor, token: int, after: int) -> tuple[Tensor, Tensor]:
    """Pad what follows the first `token` at index `after` or later (B, R). Also: which responses have one (B,)."""
    # Detail 19: the reward model reads up to a full stop. KL and losses cover all R tokens. [lm_tasks.py:39]
    is_end = (responses == token) & (torch.arange(responses.shape[1], device=responses.device) >= after)
    earlier_ends = is_end.cumsum(1) - is_end.long()
    return responses.masked_fill(earlier_ends > 0, PAD), is_end.any(1)


@torch.no_grad()
def score_responses(reward_model: Any, queries: Tensor, responses: Tensor, task: Task, size: int) -> Tensor:
    """r(x, y), read `size` episodes at a time. (B, Q), (B, R) -> (B,)"""
    ended, parts = torch.tensor(True, device=queries.device), []
    if task.truncate_token is not None:
        responses, ended = truncate_responses(responses, int(task.truncate_token), task.truncate_after)
    for tokens in torch.cat([queries, responses], 1).split(size):
        # Detail 11: it is read at the last real token, the only one that has seen the rest. [rewards.py:47]
        last = (tokens != PAD).cumsum(1).argmax(1)  # where the count of real tokens first reaches its total
        parts.append(hidden_states(reward_model.base_model, tokens)[torch.arange(len(tokens)), last])  # (size, D)
    scores = reward_model.score(torch.cat(parts)).squeeze(1) + reward_model.config.score_offset  # the head and bias
    # Detail 20: people judged only finished responses, so an unfinished one gets a fixed low score. [lm_tasks.py:58-65]
    return scores if task.penalty_reward_value is None else torch.where(ended, scores, task.penalty_reward_value)


def shape_rewards(scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, kl_coef: float) -> Tensor:
    """Equation 2, spread over the tokens of a response. (B,), (B, R), (B, R) -> (B, R)"""
    # Detail 21: each token pays its own KL penalty, and the score comes with the last. [train_policy.py:149]
    rewards = -kl_coef * (logprobs - ref_logprobs)
    rewards[:, -1] += scores
    return rewards


# ---- 3. Improve the policy ----
def whiten(x: Tensor) -> Tensor:
    """Shift and scale to mean 0 and variance 1. 1e-8 is added to the variance, which may be zero."""
    # Detail 23: over all episodes and tokens of one process's minibatch, by population variance. [core.py:336]
    return (x - x.mean()) / (x.var(correction=0) + 1e-8).sqrt()


def estimate_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """How much more reward followed each token than was forecast: less noisy than the reward itself. All are (B, R)."""
    next_values = nn.functional.pad(values[:, 1:], (0, 1))  # nothing is to come after the last token
    advantages = rewards + gamma * next_values - values  # a token's surprise: reward + new forecast - old forecast
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]  # and a fading share of later ones (GAE)
    return advantages


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Make tokens (B, R) of positive advantage likelier, and others rarer. The mean loss, and the share clipped."""
    # Detail 26: each token is an action with its own ratio. Once that has moved by `cliprange` in the direction of
    # the advantage, the clipped loss is the larger, and it has no gradient. [train_policy.py:350-357]
    ratio = (logprobs - old_logprobs).exp()  # p now / p when sampled. At 1, its gradient is that of log p
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange)
    return torch.maximum(plain, clipped).mean(), (clipped > plain).float().mean()


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Fit the values (B, R) to the returns. Half the mean squared error, and the share clipped."""
    # Detail 27: likewise, no gradient once a value has moved by `cliprange` toward its return. [train_policy.py:343]
    clipped_values = values.clamp(old_values - cliprange, old_values + cliprange)
    plain, clipped = (values - returns) ** 2, (clipped_values - returns) ** 2
    return 0.5 * torch.maximum(plain, clipped).mean(), (clipped > plain).float().mean()


def backward_loss(policy: nn.Module, minibatch: Rollout, rewards: Tensor, ppo: PPO, accelerator: Accelerator) -> dict:
    """Add up the gradient of a minibatch's mean loss, a micro-batch at a time. Returns its statistics."""
    if ppo.whiten_rewards:
        # Detail 24: a spread of 1 keeps the value's targets on one scale. The mean is put back. [train_policy.py:325]
        rewards = whiten(rewards) + rewards.mean()
    advantages = estimate_advantages(rewards, minibatch.values, ppo.gamma, ppo.lam)
    returns = minibatch.values + advantages  # the old forecast, corrected by what happened: the value's target
    advantages = whiten(advantages)  # Detail 25: so a step's size does not depend on the rewards' [train_policy.py:338]
    stats = {"returns/mean": returns.mean(), "returns/var": returns.var(correction=0)}
    stats |= {"val/mean": minibatch.values.mean(), "val/var": minibatch.values.var(correction=0)}
    for rows in torch.arange(len(rewards)).split(ppo.micro_batch_size):
        old, share = Rollout(*(x[rows] for x in minibatch)), len(rows) / len(rewards)
        logprobs, entropies, values = policy(old.contexts, old.responses)
        pg_loss, pg_clipfrac = policy_loss(logprobs, old.logprobs, advantages[rows], ppo.cliprange)
        vf_loss, vf_clipfrac = value_loss(values, old.values, returns[rows], ppo.cliprange_value)
        loss = pg_loss + ppo.vf_coef * vf_loss
        accelerator.backward(share * loss)  # which also averages the gradient over processes
        seen = {"loss/policy": pg_loss, "loss/value": vf_loss, "loss/total": loss, "policy/entropy": entropies}
        seen |= {"policy/clipfrac": pg_clipfrac, "policy/approxkl": 0.5 * (logprobs - old.logprobs) ** 2}
        seen |= {"val/clipfrac": vf_clipfrac, "val/vpred": values, "val/error": (values - returns[rows]) ** 2}
        stats |= {name: stats.get(name, 0) + share * x.detach().mean() for name, x in seen.items()}
    return stats


# ---- 4. Report, under the original's names and as means over steps and processes; and steer beta ----
def statistics(rollout: Rollout, scores: Tensor, kl_coef: float, steps: list[dict], accelerator: Accelerator) -> dict:
    kl = (rollout.logprobs - rollout.ref_logprobs).sum(1).mean()  # as y is drawn from pi, this estimates KL(pi, rho)
    own = {"objective/kl": kl, "objective/score": scores.mean(), "objective/score_total": scores.mean() - kl_coef * kl}
    own |= {"objective/entropy": -rollout.logprobs.sum(1).mean()}
    own |= {f"ppo/{name}": torch.stack([step[name] for step in steps]).mean() for name in steps[0]}
    stats = {name: x.item() for name, x in accelerator.reduce(own, "mean").items()} | {"objective/kl_coef": kl_coef}
    return stats | {"ppo/val/var_explained": 1 - stats["ppo/val/error"] / (stats["ppo/returns/var"] or math.nan)}


def adapt_kl_coef(kl_coef: float, kl: float, target: float, batch_size: int, horizon: int) -> float:
    """The paper's section 2.2: raise beta while the KL is above its target, and lower it while it is below."""
    # Detail 28: the change is in proportion to the episodes seen, whatever the batch size. [train_policy.py:120-124]
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * batch_size / horizon)


# ---- Loading, checks and logs: skip to `train` on a first reading ----
MODEL_TYPES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")  # others may scale logits or ignore masks
HUB_OPTIONS = {"bookcorpus/bookcorpus": {"revision": "refs/convert/parquet"}, "abisee/cnn_dailymail": {"name": "3.0.0"}}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"Error: {problem}")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)  # all of it is plain text


def token_id(tokenizer: Tokenizer, token: Any) -> int | None:
    lead = len(encode(tokenizer, "0"))  # some tokenizers spell a token otherwise at the start of a text
    ids = encode(tokenizer, "0" + token)[lead:] if isinstance(token, str) else [token]
    require(token is None or (len(ids) == 1 and ids[0] in range(len(tokenizer))), f"{token!r} is not one token.")
    return ids[0]


def load_model(kind: Any, name: str, task: Task, **config: Any) -> tuple[Any, Tokenizer]:
    try:
        model = kind.from_pretrained(name, dtype="float32", use_safetensors=True, trust_remote_code=False, **config)
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: could not load the model {name}: {error}") from None
    require(model.config.model_type in MODEL_TYPES, f"{name} is none of {MODEL_TYPES}. Try the _accelerate script.")
    length = task.query_length + task.response_length + len(encode(tokenizer, task.query_prefix + task.query_suffix))
    require(length <= model.config.max_position_embeddings, f"{name} cannot read an episode of {length} tokens.")
    # Detail 4: no dropout, ever. PPO would take its noise for a change of policy. [policy.py:48]
    return model.to(PartialState().device).eval(), tokenizer


def load_data(name: str, **hub_options: str) -> Dataset:
    path = Path(name) if Path(name).exists() else Path(__file__).parent / name  # demo/ lies beside this script
    kind = {".txt": "text", ".json": "json", ".jsonl": "json"}.get(path.suffix) if path.is_file() else None
    require(kind or not (path.suffix or path.exists()), f"{name}: there is no such .txt, .json or .jsonl file.")
    local = {"data_files": str(path).replace("[", "[[]"), "encoding": "utf-8-sig"}  # the library reads [ as a pattern
    try:
        return load_dataset(kind or name, split="train", **local if kind else HUB_OPTIONS.get(name, hub_options))
    except Exception as error:  # the library has no common class for network, file and format errors
        raise SystemExit(f"Error: could not read {name}: {error.__cause__ or error!r}") from None


def start_logs(folder: Path, config: dict[str, Any]) -> None:
    print(f"Training on {PartialState().num_processes} x {PartialState().device.type}, in float32, into {folder}")
    config |= {"format_version": 1, "code": {"script": sha256(Path(__file__).read_bytes()).hexdigest()}}
    wandb.init(project="lm-human-preference-details", config=config, mode=None if config["track"] else "disabled")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def log(folder: Path, update: int, stats: dict[str, float], episodes: int, length: int) -> None:
    counts = {"updates": 1, "episodes": episodes, "steps/serial": length, "steps/total": episodes * length}
    stats = stats | {f"elapsed/{name}": (update + 1) * count for name, count in counts.items()}
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": update, **stats}), file=file)
    wandb.log(stats, step=update)


def check_args(args: Args, world_size: int) -> None:
    task, ppo, folder = args.task, args.ppo, Path(args.run_dir, "policy")
    require(not any(folder.glob("*")), f"{folder} holds a run already. Give another --run-dir.")
    for name in ("total_episodes", "micro_batch_size", "nminibatches", "noptepochs", "temperature", "kl_horizon"):
        require((vars(ppo) | vars(task) | vars(args.rewards))[name] > 0, f"{name} must be above 0.")
    slices, least = world_size * ppo.nminibatches, 8 if ppo.whiten_rewards else 2  # whitening needs several episodes
    require(ppo.batch_size % slices == 0, f"--ppo.batch-size must be a multiple of {slices}: processes x minibatches.")
    require(ppo.batch_size >= least * slices, f"--ppo.batch-size must be {least * slices} or more, for whitening.")
    if task.truncate_token is not None:
        require(task.truncate_after < task.response_length, "--task.truncate-after must be below the response length.")


def load_reward_model(name: str, tokenizer: Tokenizer, task: Task) -> Any:
    require(Path(name, "config.json").exists(), f"{name} holds no model. Give stage 1's as --rewards.trained-model.")
    model, own = load_model(hf.AutoModelForSequenceClassification, name, task)
    form, advice = getattr(model.config, "text_format", {}), "Use train_policy_accelerate.py."
    is_plain = not form.get("chat") and not (form.get("special_tokens") and own.encode(""))  # no opening token
    require(is_plain and hasattr(model.config, "score_offset"), f"{name} reads chats, or is not from stage 1. {advice}")
    require(own.get_vocab().items() >= tokenizer.get_vocab().items(), f"{name} has another vocabulary. {advice}")
    return model


# ---- The algorithm ----
def train(args: Args) -> Path:
    accelerator = Accelerator(mixed_precision="no", cpu=not torch.accelerator.is_available())
    ppo, folder = args.ppo, Path(args.run_dir, "policy")
    check_args(args, accelerator.num_processes)
    torch.manual_seed(args.seed + 100003 * accelerator.process_index)  # each process samples other responses
    lm, tokenizer = load_model(hf.AutoModelForCausalLM, args.base_model, args.task)
    task = replace(args.task, truncate_token=token_id(tokenizer, args.task.truncate_token))
    reward_model = load_reward_model(args.rewards.trained_model or f"{args.run_dir}/reward/model", tokenizer, task)
    stream = query_stream(task, tokenizer)
    policy, ref_policy = Policy(lm, task.temperature), Policy(deepcopy(lm), task.temperature)  # pi, and rho
    parallel, optimizer = accelerator.prepare(policy, torch.optim.Adam(policy.parameters(), fused=True))  # same weights
    if accelerator.is_main_process:
        config = asdict(args) | {"task": asdict(task)}
        config["ppo"]["num_shards"] = accelerator.num_processes
        config["rewards"]["label_dataset"] = getattr(reward_model.config, "label_dataset", None)
        start_logs(folder, config)

    kl_coef, t = args.rewards.kl_coef, 0
    # Detail 29: the number of updates rounds up, and the rate falls in a line over them. [train_policy.py:78]
    num_updates = math.ceil(ppo.total_episodes / ppo.batch_size)
    for update in tqdm(range(num_updates), desc="policy", disable=not accelerator.is_main_process):
        lr = ppo.lr * (1 - update / num_updates)

        # 1. Answer a batch of queries: y ~ pi(. | x).
        queries, contexts = next_batch(stream, ppo.batch_size, task, tokenizer)
        rollout = collect_rollout(policy, ref_policy, contexts, args)

        # 2. reward(x, y) = r(x, y) - beta * log(pi(y | x) / rho(y | x))
        scores = score_responses(reward_model, queries, rollout.responses, task, ppo.micro_batch_size)  # (B,)
        rewards = shape_rewards(scores, rollout.logprobs, rollout.ref_logprobs, kl_coef)  # (B, R)

        # 3. Learn from this batch for a few epochs. PPO's clips keep pi near the policy that sampled it.
        steps = []
        for _ in range(ppo.noptepochs):
            # Detail 22: in each epoch, each process shuffles its own episodes anew. [train_policy.py:184-188]
            for rows in torch.randperm(len(queries)).chunk(ppo.nminibatches):
                minibatch = Rollout(*(x[rows] for x in rollout))
                steps.append(backward_loss(parallel, minibatch, rewards[rows], ppo, accelerator))
                adam_step(optimizer, lr, t := t + 1)

        # 4. Report, and steer beta. All processes see the same mean KL, so their betas stay equal.
        stats = statistics(rollout, scores, kl_coef, steps, accelerator)
        if accelerator.is_main_process:
            log(folder, update, stats | {"lr": lr}, ppo.batch_size, task.response_length)
            query, response = (tokenizer.decode(x[0][x[0] != PAD]) for x in (queries, rollout.responses))
            tqdm.write(f"mean score {scores.mean():.2f}, KL {stats['objective/kl']:.2f}; e.g. {query!r} {response!r}")
        if target := args.rewards.kl_target:
            kl_coef = adapt_kl_coef(kl_coef, stats["objective/kl"], target, ppo.batch_size, args.rewards.kl_horizon)

    if accelerator.is_main_process:
        lm.generation_config.update(do_sample=True, temperature=task.temperature, top_k=0)
        lm.config.format_version = 1
        lm.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        wandb.finish()
    return folder / "model"


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
