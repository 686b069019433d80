# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "accelerate>=1.10", "datasets", "numpy", "torch>=2.6", "tqdm", "transformers>=5.24.1,<6",
#     "tyro", "wandb>=0.32",
# ]
# ///
"""Stage 2 of Ziegler et al. 2019 (arXiv:1909.08593): fine-tune a language model by PPO.

The policy pi is a language model that starts as a copy of the base model rho. It answers a query x
with a response y, and the two together are an episode. Stage 1's reward model gives the episode a
score r(x, y). Proximal policy optimisation (PPO) trains pi to raise the paper's equation 2:

    reward(x, y) = r(x, y) - beta * log(pi(y | x) / rho(y | x))

The logarithm is "the KL": its mean over pi's responses is the KL divergence of pi from rho.

After the options comes `train`, and then its six steps. A "Detail" is a choice that the paper
leaves out. The details are numbered over both stages, and each cites a line of
github.com/openai/lm-human-preferences. That code ran as 8 processes, and so does this:

    accelerate launch --num_processes 8 train_policy.py --rewards.trained-model RUN/reward/model

train_policy_accelerate.py takes the same flags. It adds resuming, chat models and LoRA.

Shapes: B episodes, Q query tokens, C context tokens (a query with its prefix and suffix),
R response tokens, T tokens of any kind, D the model's width, V the vocabulary.
"""

import gzip
import json
import math
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
import tyro
import wandb
from accelerate import Accelerator, PartialState
from accelerate.utils import reduce
from datasets import load_dataset
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase as Tokenizer


@dataclass
class Task:
    query_dataset: str = "bookcorpus/bookcorpus"  # Queries are cut from this data set or file.
    shuffle: bool = True  # Without it, the texts are read in the file's order.
    query_length: int = 64  # A query has at most this many tokens.
    response_length: int = 24  # A response has exactly this many tokens.
    start_text: str | None = None  # A query starts after the first occurrence of this token.
    end_text: str | None = None  # A query ends on the last occurrence of this token.
    query_prefix: str = ""  # The language model reads this before each query.
    query_suffix: str = ""  # The language model reads this after each query.
    truncate_token: int | str | None = "."  # PPO scores a response up to this token (text or id).
    truncate_after: int = 16  # That token counts only from this index of the response on.
    penalty_reward_value: float | None = -1.0  # A response without that token gets this score.
    temperature: float = 0.7  # The logits are divided by this.


@dataclass
class Rewards:
    trained_model: str | None = None  # Load this reward model, or else RUN_DIR/reward/model.
    kl_coef: float = 0.15  # Beta starts at this value.
    kl_target: float | None = 6.0  # Beta is steered until the KL is this. None keeps beta fixed.
    kl_horizon: int = 10000  # Over this many episodes, beta changes by about a fifth at most.


@dataclass
class PPO:
    total_episodes: int = 1_000_000
    batch_size: int = 512  # An update samples this many episodes, over all processes.
    noptepochs: int = 4  # It then makes this many passes, or epochs, over them.
    nminibatches: int = 1  # An epoch takes this many steps of Adam, each on a part of the batch.
    micro_batch_size: int = 16  # A process holds this many episodes in memory at once.
    lr: float = 1e-5  # This is the learning rate of the first update.
    vf_coef: float = 0.1  # This is the weight of the value loss.
    cliprange: float = 0.2  # The loss stops pushing a probability that has changed by this share.
    cliprange_value: float = 0.2  # The loss stops pushing a value that has changed by this much.
    gamma: float = 1.0  # A reward that comes k tokens later is weighted by gamma^k.
    lam: float = 0.95  # This is GAE's lambda, which `estimate_advantages` explains.
    whiten_rewards: bool = True  # Scale the rewards of each minibatch to variance 1.


def new_run_dir() -> str:
    return time.strftime("runs/%Y%m%d-%H%M%S-") + secrets.token_hex(3)


@dataclass
class Args:
    base_model: str = "openai-community/gpt2"  # This is a Hugging Face id, or a folder.
    run_dir: str = field(default_factory=new_run_dir)  # The results go into this folder.
    seed: int = 1
    track: bool = False  # Log to Weights & Biases.
    task: Task = field(default_factory=Task)
    rewards: Rewards = field(default_factory=Rewards)
    ppo: PPO = field(default_factory=PPO)
    snapshot_interval: int | None = None  # Also save the policy every this many updates.


def train(args: Args) -> Path:
    accelerator = connect(args.track)
    folder = check_args(args, accelerator.num_processes)
    torch.manual_seed(args.seed + 100003 * accelerator.process_index)  # Each has its own seed.

    lm = load_model(hf.AutoModelForCausalLM, args.base_model)
    tokenizer = load_tokenizer(args.base_model, args.task, lm.config.max_position_embeddings)
    task = replace(args.task, truncate_token=token_id(tokenizer, args.task.truncate_token))
    args = replace(args, task=task)
    reward_model = load_reward_model(args, tokenizer)
    stream = query_stream(task, tokenizer)
    policy = Policy(lm, task.temperature)  # This is pi.
    ref_policy = deepcopy(policy)  # This is rho, which is never trained.
    synced_policy = accelerator.prepare(policy)  # This wrapper averages gradients over processes.
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    if accelerator.is_main_process:
        tracker = start_logs(folder, run_config(args, reward_model))

    ppo = args.ppo
    kl_coef = args.rewards.kl_coef  # This is beta.
    steps_taken = 0
    start_time = time.time()
    # Detail 29: the number of updates rounds up, and the learning rate falls in a line over them.
    # See OpenAI's train_policy.py:78.
    num_updates = math.ceil(ppo.total_episodes / ppo.batch_size)
    for update in tqdm(range(num_updates), "policy", disable=not accelerator.is_main_process):
        lr = ppo.lr * (1 - update / num_updates)

        # 1. Sample a response to each query. Each process takes its share of the batch.
        queries, contexts = next_batch(stream, ppo.batch_size, task, tokenizer)
        rollout = collect_rollout(policy, ref_policy, contexts, args)

        # 2. Score each episode.
        scores, ended = score_responses(reward_model, queries, rollout.responses, args)

        # 3. Turn the scores into a reward for each token.
        rewards = shape_rewards(scores, rollout.logprobs, rollout.ref_logprobs, kl_coef)

        step_stats = []
        for rows in minibatches(len(queries), ppo):  # This runs through all the epochs.
            minibatch = rollout.select(rows)

            # 4. Estimate each token's advantage: how far the rewards beat their forecast.
            advantages, returns = advantages_and_returns(rewards[rows], minibatch.values, ppo)

            # 5. Compute the loss, and its gradient.
            loss_stats = backward_loss(synced_policy, minibatch, advantages, returns, ppo)
            step_stats.append(loss_stats)

            # 6. Take a step.
            steps_taken += 1
            adam_step(optimizer, lr, steps_taken)

        # Report the update.
        check_finite(policy, f"in update {update}")
        stats = statistics(rollout, scores, ended, kl_coef, step_stats)
        stats["objective/kl_coef"] = kl_coef
        stats["lr"] = lr
        stats["elapsed/time"] = time.time() - start_time
        if accelerator.is_main_process:
            log(folder, tracker, update, stats, args)
            log_samples(folder, update, num_updates, queries, rollout, scores, kl_coef, tokenizer)
            if args.snapshot_interval and (update + 1) % args.snapshot_interval == 0:
                save_policy(policy, tokenizer, folder / f"snapshots/update-{update + 1}")

        # Steer beta. All processes see the same mean KL, so their betas stay equal.
        if args.rewards.kl_target:
            kl_coef = adapt_kl_coef(
                kl_coef,
                stats["objective/kl"],
                args.rewards.kl_target,
                ppo.batch_size,
                args.rewards.kl_horizon,
            )

    if accelerator.is_main_process:
        save_policy(policy, tokenizer, folder / "model")
        if tracker:
            tracker.finish()
    return folder / "model"


# ---- 1. Sample: the policy answers a batch of queries ----


class Policy(nn.Module):
    """A language model with a value head, which forecasts the reward still to come."""

    def __init__(self, lm: Any, temperature: float) -> None:
        super().__init__()
        self.lm = lm
        self.temperature = temperature
        # Detail 17: the value head starts at zero. See OpenAI's model.py:368.
        self.value_head = nn.Linear(lm.config.hidden_size, 1, device=lm.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        # Detail 4: dropout stays off in training, as PPO would take its noise for a change of
        # policy. See OpenAI's policy.py:48.
        self.eval()

    def forward(self, contexts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give three numbers for each response token: log-probability, entropy and value."""
        tokens = torch.cat([contexts, responses], 1)
        hidden = hidden_states(self.lm.base_model, tokens)  # (B, C + R, D)
        # A state predicts the next token, so the response's states start one position early.
        hidden = hidden[:, contexts.shape[1] - 1 : -1]  # (B, R, D)
        # Detail 6: the temperature is part of the policy. It applies here as it did in sampling.
        # See OpenAI's policy.py:121.
        output_layer = self.lm.get_output_embeddings()
        all_logprobs = (output_layer(hidden) / self.temperature).log_softmax(2)  # (B, R, V)
        logprobs = all_logprobs.gather(2, responses[:, :, None]).squeeze(2)  # (B, R)
        entropies = -(all_logprobs.exp() * all_logprobs).sum(2)  # (B, R)
        # Detail 18: the policy and the value share the transformer, so the value loss trains it
        # too. See OpenAI's policy.py:26.
        values = self.value_head(hidden).squeeze(2)  # (B, R), each a forecast from before its token
        return logprobs, entropies, values


class Rollout(NamedTuple):
    """A batch of episodes, with the numbers that they had before the policy learned from them."""

    contexts: Tensor  # (B, C)
    responses: Tensor  # (B, R)
    logprobs: Tensor  # (B, R), under pi
    ref_logprobs: Tensor  # (B, R), under rho
    values: Tensor  # (B, R)

    def select(self, rows: Tensor) -> "Rollout":
        return Rollout(*(tensor[rows] for tensor in self))


@torch.no_grad()
def collect_rollout(policy: Policy, ref_policy: Policy, contexts: Tensor, args: Args) -> Rollout:
    """Sample a response to each context, one micro-batch at a time."""
    length = args.task.response_length
    parts = []
    for context in contexts.split(args.ppo.micro_batch_size):
        responses = sample_responses(policy.lm, context, length, policy.temperature)
        logprobs, _, values = policy(context, responses)
        ref_logprobs, _, _ = ref_policy(context, responses)
        parts.append(Rollout(context, responses, logprobs, ref_logprobs, values))
    fields = zip(*parts, strict=True)  # This groups all the contexts, all the responses, and so on.
    return Rollout(*map(torch.cat, fields))


# ---- For step 1: queries, and how a response is drawn (the same in both stages) ----

PAD = -1  # No vocabulary has this id, so no real token can be taken for padding.


def query_stream(task: Task, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Give the task's queries one by one, and start again when they run out."""
    records = load_texts(task.query_dataset)
    start_token = token_id(tokenizer, task.start_text)
    end_token = token_id(tokenizer, task.end_text)

    def query_at(index: int) -> list[int]:
        text = records[int(index)]["text"] or ""
        return make_query(encode(tokenizer, text), task.query_length, start_token, end_token)

    # Detail 2: the order does not depend on the run's seed, so all runs answer the same queries.
    # See OpenAI's datasets.py:33.
    order: Any = range(len(records))
    if task.shuffle:
        fixed_seed = torch.Generator().manual_seed(0)
        order = torch.randperm(len(records), generator=fixed_seed, dtype=torch.int32).numpy()
    check_queries([query_at(index) for index in order[:1000]])
    queries = map(query_at, cycle(order))
    return filter(None, queries)  # This skips the empty ones.


def make_query(
    tokens: list[int], length: int, start_token: int | None, end_token: int | None
) -> list[int]:
    """Cut a query from a text's tokens. If the result is empty, the text is skipped."""
    # Detail 1: drop everything up to the start token, cut to length, and then cut back to the end
    # token. With "." for both, a query is whole sentences. See OpenAI's datasets.py:49.
    if start_token is not None:
        if start_token not in tokens:
            return []
        start = tokens.index(start_token) + 1
        if start < len(tokens):  # If the start token is the text's last, the text stays whole.
            tokens = tokens[start:]
    tokens = tokens[:length]
    if end_token is not None:
        while tokens and tokens[-1] != end_token:
            tokens = tokens[:-1]
    return tokens


def next_batch(
    stream: Iterator[list[int]], size: int, task: Task, tokenizer: Tokenizer
) -> tuple[Tensor, Tensor]:
    """Give this process its share of `size` queries (B, Q), and their contexts (B, C)."""
    state = PartialState()  # This knows the processes, which are one to a GPU.
    whole_batch = list(islice(stream, size))
    queries = whole_batch[state.process_index :: state.num_processes]
    # Detail 3: a context is the query between a prefix and a suffix, such as "TL;DR:". The language
    # model reads the context, and the reward model the bare query. See OpenAI's lm_tasks.py:73.
    prefix = encode(tokenizer, task.query_prefix)
    suffix = encode(tokenizer, task.query_suffix)
    contexts = [prefix + query + suffix for query in queries]
    return pad_left(queries), pad_left(contexts)


def pad_left(rows: list[list[int]]) -> Tensor:
    width = max(len(row) for row in rows)
    padded = [[PAD] * (width - len(row)) + row for row in rows]
    return torch.tensor(padded, device=PartialState().device)


@torch.no_grad()
def sample_responses(
    lm: hf.PreTrainedModel, contexts: Tensor, length: int, temperature: float
) -> Tensor:
    """Continue each context by `length` tokens. (B, C) -> (B, R)"""
    tokens = contexts
    cache = hf.DynamicCache()
    output_layer = lm.get_output_embeddings()
    # Detail 7: we always draw R tokens from the full softmax, with no top-k and no stop at the
    # end-of-text token. See OpenAI's language/sample.py:58.
    for _ in range(length):
        hidden = hidden_states(lm.base_model, tokens, cache)[:, -1]  # (B, D)
        logits = output_layer(hidden) / temperature  # (B, V)
        # A NaN in the model's weights must not crash the draw, as `train` will stop and say so.
        probabilities = logits.softmax(1).nan_to_num(1.0)
        token = torch.multinomial(probabilities, 1)  # (B, 1)
        tokens = torch.cat([tokens, token], 1)
    return tokens[:, -length:]


def hidden_states(
    transformer: nn.Module, tokens: Tensor, cache: hf.DynamicCache | None = None
) -> Tensor:
    """Run the transformer on the tokens that are not in the cache. (B, T) -> (B, T - cached, D)"""
    # Detail 5: padding is masked and takes up no position, so it changes no result.
    # See OpenAI's model.py:265.
    is_real = tokens != PAD
    positions = is_real.cumsum(1) - 1  # The first real token of a row is at position 0.
    cached = 0 if cache is None else cache.get_seq_length()
    # For padding, ids and positions are -1. The model needs valid ones, and will ignore them.
    output = transformer(
        tokens[:, cached:].clamp(min=0),
        position_ids=positions[:, cached:].clamp(min=0),
        attention_mask=is_real,
        cache=cache,  # Older versions of transformers call this past_key_values.
        use_cache=cache is not None,
    )
    return output.last_hidden_state


# ---- 2. Score: the reward model judges each episode ----


@torch.no_grad()
def score_responses(
    reward_model: Any, queries: Tensor, responses: Tensor, args: Args
) -> tuple[Tensor, Tensor]:
    """Give each episode's score r(x, y), and say whether its response ended. Both are (B,)."""
    task = args.task
    ended = responses.new_ones(len(responses), dtype=torch.bool)
    if task.truncate_token is not None:
        stop_token = int(task.truncate_token)  # `train` has turned it into an id.
        responses, ended = truncate_responses(responses, stop_token, task.truncate_after)
    episodes = torch.cat([queries, responses], 1)  # (B, Q + R)
    last_states = []
    for tokens in episodes.split(args.ppo.micro_batch_size):
        hidden = hidden_states(reward_model.base_model, tokens)  # (rows, Q + R, D)
        # Detail 11: the score is read at the last real token, the only one that has seen all the
        # others. See OpenAI's rewards.py:47.
        real_so_far = (tokens != PAD).cumsum(1)
        last = real_so_far.argmax(1)  # Of equal counts, this takes the first.
        last_states.append(hidden[torch.arange(len(tokens)), last])
    logits = reward_model.score(torch.cat(last_states)).squeeze(1)  # `score` is a linear layer.
    scores = logits + reward_model.config.score_offset  # The offset is stage 1's bias.
    # Detail 20: people judged only responses that had ended, so any other gets a fixed low score.
    # See OpenAI's lm_tasks.py:58.
    if task.penalty_reward_value is not None:
        scores = torch.where(ended, scores, task.penalty_reward_value)
    return scores, ended


def truncate_responses(responses: Tensor, token: int, after: int) -> tuple[Tensor, Tensor]:
    """End each response at `token`, looking from index `after` on. What follows becomes PAD.

    Give the responses (B, R), and whether each has come to such an end (B,).
    """
    # Detail 19: the reward model reads a response only up to a full stop. The KL and the losses
    # still cover all R tokens. See OpenAI's lm_tasks.py:39.
    is_end = responses == token
    is_end[:, :after] = False
    ends_so_far = is_end.cumsum(1)
    earlier_ends = ends_so_far - is_end.long()  # A token does not count itself.
    truncated = responses.masked_fill(earlier_ends > 0, PAD)
    return truncated, is_end.any(1)


# ---- 3. Rewards: the score, less the price of straying from the base model ----


def shape_rewards(scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, kl_coef: float) -> Tensor:
    """Spread equation 2 over the tokens of a response. (B,), (B, R), (B, R) -> (B, R)"""
    # Detail 21: each token pays its own part of the KL penalty, and the score comes with the last
    # token. See OpenAI's train_policy.py:149.
    rewards = -kl_coef * (logprobs - ref_logprobs)
    rewards[:, -1] += scores
    return rewards


# ---- 4. Advantages: how much better than forecast each token turned out ----


def minibatches(num_episodes: int, ppo: PPO) -> Iterator[Tensor]:
    """Give the rows of the batch that each step of Adam learns from."""
    for _ in range(ppo.noptepochs):
        # Detail 22: in every epoch, each process shuffles its own episodes anew.
        # See OpenAI's train_policy.py:184.
        yield from torch.randperm(num_episodes).chunk(ppo.nminibatches)


def advantages_and_returns(rewards: Tensor, values: Tensor, ppo: PPO) -> tuple[Tensor, Tensor]:
    """Give what the policy learns from, and what the value head should have said. Both (B, R)."""
    if ppo.whiten_rewards:
        # Detail 24: the rewards get variance 1, so that the value's targets stay on one scale. As
        # in the original, they get their mean back. See OpenAI's train_policy.py:325.
        rewards = whiten(rewards) + rewards.mean()
    advantages = estimate_advantages(rewards, values, ppo.gamma, ppo.lam)
    returns = values + advantages  # This is the forecast, corrected by what happened.
    # Detail 25: the advantages are always whitened, so that the size of a step does not depend on
    # the size of the rewards. See OpenAI's train_policy.py:338.
    advantages = whiten(advantages)
    return advantages, returns


def estimate_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Do generalised advantage estimation (GAE). All tensors are (B, R)."""
    next_values = nn.functional.pad(values[:, 1:], (0, 1))  # Nothing follows the last token.
    # A token's TD error is its reward plus the forecast after it, less the forecast before it.
    td_errors = rewards + gamma * next_values - values
    # Its advantage is its own error, plus a fading share of the later ones. With lambda = 1, that
    # is all the reward that followed, less the forecast. A lower lambda trusts the forecasts more.
    advantages = td_errors.clone()
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def whiten(x: Tensor) -> Tensor:
    """Shift and scale to mean 0 and variance 1. As the variance may be 0, 1e-8 is added to it."""
    # Detail 23: one mean and one variance cover all episodes and tokens of this process's
    # minibatch. The variance divides by n, and not by n - 1. See OpenAI's core.py:336.
    variance = x.var(correction=0)
    return (x - x.mean()) / (variance + 1e-8).sqrt()


# ---- 5. Loss: make good tokens likelier, and forecast better ----


def ppo_loss(
    policy: nn.Module, old: Rollout, advantages: Tensor, returns: Tensor, ppo: PPO
) -> tuple[Tensor, dict[str, Tensor]]:
    """Give the loss of the policy as it is now, on episodes that it sampled earlier."""
    logprobs, entropies, values = policy(old.contexts, old.responses)
    pg_loss, pg_clipfrac = policy_loss(logprobs, old.logprobs, advantages, ppo.cliprange)
    vf_loss, vf_clipfrac = value_loss(values, old.values, returns, ppo.cliprange_value)
    loss = pg_loss + ppo.vf_coef * vf_loss  # pg is policy gradient, and vf is value function.

    # The rest is only logged, under the original's names.
    stats = {
        "ppo/loss/total": loss,
        "ppo/loss/policy": pg_loss,
        "ppo/loss/value": vf_loss,
        "ppo/policy/entropy": entropies,
        "ppo/policy/approxkl": 0.5 * (logprobs - old.logprobs) ** 2,
        "ppo/policy/clipfrac": pg_clipfrac,
        "ppo/val/vpred": values,
        "ppo/val/error": (values - returns) ** 2,
        "ppo/val/clipfrac": vf_clipfrac,
    }
    return loss, {name: x.detach().mean() for name, x in stats.items()}


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float
) -> tuple[Tensor, Tensor]:
    """Give PPO's mean loss over the tokens (B, R), and the share of them that is clipped."""
    # Detail 26: every token is an action, with its own ratio and its own clip.
    # See OpenAI's train_policy.py:350.
    ratio = (logprobs - old_logprobs).exp()  # This is new probability / old probability.
    clipped_ratio = ratio.clamp(1 - cliprange, 1 + cliprange)
    plain_loss = -advantages * ratio
    clipped_loss = -advantages * clipped_ratio
    # By taking the larger, a token gains nothing from moving past the clip in the direction of its
    # advantage, but still pays for moving the wrong way.
    loss = torch.maximum(plain_loss, clipped_loss).mean()
    is_clipped = clipped_loss > plain_loss
    return loss, is_clipped.float().mean()


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float
) -> tuple[Tensor, Tensor]:
    """Give half the mean squared error of the values (B, R), and the share that is clipped."""
    # Detail 27: the value is clipped too. Once it is `cliprange` away from its old value, it gains
    # nothing from moving closer to its return. See OpenAI's train_policy.py:343.
    clipped_values = values.clamp(old_values - cliprange, old_values + cliprange)
    plain_error = (values - returns) ** 2
    clipped_error = (clipped_values - returns) ** 2
    loss = 0.5 * torch.maximum(plain_error, clipped_error).mean()
    is_clipped = clipped_error > plain_error
    return loss, is_clipped.float().mean()


def backward_loss(
    policy: Any, minibatch: Rollout, advantages: Tensor, returns: Tensor, ppo: PPO
) -> dict[str, Tensor]:
    """Add up the gradient of `ppo_loss`, one micro-batch at a time, and give the statistics."""
    stats = {
        "ppo/returns/mean": returns.mean(),
        "ppo/returns/var": returns.var(correction=0),
        "ppo/val/mean": minibatch.values.mean(),
        "ppo/val/var": minibatch.values.var(correction=0),
    }
    # The processes are to average their gradients only once, in the last backward pass. A model
    # that is shared by several has `no_sync` to put that off, and `nullcontext` does nothing.
    no_sync = getattr(policy, "no_sync", nullcontext)
    micro_batches = torch.arange(len(advantages)).split(ppo.micro_batch_size)
    for rows in micro_batches:
        part = minibatch.select(rows)
        share = len(rows) / len(advantages)
        is_last = rows is micro_batches[-1]
        with nullcontext() if is_last else no_sync():
            loss, part_stats = ppo_loss(policy, part, advantages[rows], returns[rows], ppo)
            (share * loss).backward()
        for name, x in part_stats.items():
            stats[name] = stats.get(name, 0) + share * x
    return stats


# ---- 6. Step: Adam, as TensorFlow has it (the same in both stages) ----


def adam_step(optimizer: torch.optim.Optimizer, lr: float, t: int) -> None:
    """Take the run's step number t = 1, 2, ... at the rate `lr`, and clear the gradients."""
    # Detail 8: Adam divides a step by sqrt(v), where v is a running mean of squared gradients.
    #     PyTorch's divisor:     sqrt(v) / correction + eps
    #     TensorFlow's divisor:  sqrt(v) / correction + eps / correction
    # The original used TensorFlow's, which makes the first steps smaller. See OpenAI's core.py:627.
    correction = math.sqrt(1 - 0.999**t)  # 0.999 is the decay of Adam's running mean.
    settings = optimizer.param_groups[0]
    settings["eps"] = 1e-5 / correction
    settings["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


# ---- After the steps: measure the update, and steer beta ----


def statistics(
    rollout: Rollout, scores: Tensor, ended: Tensor, kl_coef: float, step_stats: list[dict]
) -> dict[str, float]:
    """Give the update's numbers, as means over its steps and over all processes."""
    kl = (rollout.logprobs - rollout.ref_logprobs).sum(1).mean()
    stats = {
        "objective/score": scores.mean(),
        "objective/kl": kl,
        "objective/score_total": scores.mean() - kl_coef * kl,
        "objective/entropy": -rollout.logprobs.sum(1).mean(),
        "response/ended": ended.float().mean(),
    }
    for name in step_stats[0]:
        stats[name] = torch.stack([step[name] for step in step_stats]).mean()
    stats = reduce(stats, "mean")  # This averages over the processes.
    stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / stats["ppo/returns/var"]
    return {name: x.item() for name, x in stats.items()}


def adapt_kl_coef(kl_coef: float, kl: float, target: float, batch_size: int, horizon: int) -> float:
    """Raise beta if the KL is above its target, and lower it if not (the paper's section 2.2)."""
    error = kl / target - 1
    clipped_error = min(max(error, -0.2), 0.2)
    # Detail 28: the change is in proportion to the episodes seen, so beta moves at one pace for
    # any batch size. See OpenAI's train_policy.py:120.
    return kl_coef * (1 + clipped_error * batch_size / horizon)


# ---- Loading, checks and logs ----

# Other kinds of model may scale their logits or ignore a mask, which the code above does not know.
MODEL_TYPES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
HUB_OPTIONS = {
    "bookcorpus/bookcorpus": {"revision": "refs/convert/parquet"},
    "abisee/cnn_dailymail": {"name": "3.0.0"},
}
HUB_COLUMNS = {
    "abisee/cnn_dailymail": "article",
    "vwxyzjn/summarize_from_feedback_tldr_3_filtered": "post",
}
USE_FULL = "Try train_policy_accelerate.py."


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"Error: {problem}")


@contextmanager
def failing_with(problem: str) -> Iterator[None]:
    """Turn a library's error into a message with no traceback."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"Error: {problem}: {error}") from None


def connect(track: bool) -> Accelerator:
    """Join the other processes, in plain float32 whatever accelerate's config file says."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a character.
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        is_on = os.getenv(f"ACCELERATE_USE_{plugin}") == "true"
        require(not is_on, f"{plugin} is not supported. Turn it off with `accelerate config`.")
    use_gpu = torch.accelerator.is_available()
    require(
        use_gpu or not torch.cuda.device_count(),
        "torch cannot use the GPUs. Update their driver, or set CUDA_VISIBLE_DEVICES=-1.",
    )
    if "WORLD_SIZE" in os.environ and torch.backends.mps.is_available():
        use_gpu = False  # On a Mac, processes can be joined only on the CPU.
    if track and wandb.setup().settings.mode == "online":
        advice = "--track needs `wandb login`, or WANDB_MODE=offline"
        with failing_with(advice):
            require(wandb.login(prompt=False, verify=True), advice)
    with failing_with("accelerate did not start in float32. In a notebook, restart the kernel"):
        return Accelerator(mixed_precision="no", dynamo_backend="no", cpu=not use_gpu)


def locate(name: str) -> str:
    """Look in the working folder, and then beside this script, where demo/ and mini/ lie."""
    beside = Path(__file__).parent / name
    if beside.exists() and not Path(name).exists():
        return str(beside)
    return os.path.expanduser(name)


def load_model(kind: Any, name: str, **options: Any) -> Any:
    hf.logging.set_verbosity_error()
    path = locate(name)
    with failing_with(f"could not load the model {name}"):
        config = hf.AutoConfig.from_pretrained(path, trust_remote_code=False, **options)
        require(config.model_type in MODEL_TYPES, f"{name} is none of {MODEL_TYPES}. {USE_FULL}")
        require(not getattr(config, "quantization_config", None), f"{name} must not be quantised.")
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # It is the same, only faster.
        model, report = kind.from_pretrained(
            path,
            config=config,
            dtype="float32",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = set(report["missing_keys"])
    if "num_labels" in options:  # Stage 1 is asking for a new head.
        missing.discard("score.weight")
    require(not missing, f"{name} is the wrong kind of model: it has no weights for {missing}.")
    return model.to(PartialState().device)


def load_tokenizer(name: str, task: Task, max_length: int) -> Tokenizer:
    """Load the tokenizer, and check that it suits this script and the task."""
    with failing_with(f"could not load the tokenizer of {name}"):
        tokenizer = hf.AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False)
    require(
        len(tokenizer) > len(tokenizer.all_special_ids),
        f"{name} has no tokenizer. Save one in the same folder.",
    )
    # We join texts by joining their tokens, so "a" and "a" must give two characters and no more.
    joined = tokenizer.decode(2 * tokenizer.encode("a"))
    require(len(joined) <= 2, f"{name} adds a token or a space to every text. {USE_FULL}")
    affixes = encode(tokenizer, task.query_prefix + task.query_suffix)
    length = task.query_length + task.response_length + len(affixes)
    require(length <= max_length, f"{name} cannot read an episode of {length} tokens.")
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenise plain text, in which even "<|endoftext|>" is ordinary letters."""
    return tokenizer.encode(text, split_special_tokens=True)


def token_id(tokenizer: Tokenizer, token: int | str | None) -> int | None:
    if token is None:
        return None
    ids = tokenizer.encode(token) if isinstance(token, str) else [token]
    require(
        len(ids) == 1 and 0 <= ids[0] < len(tokenizer),
        f"{token!r} is not one token.",
    )
    return ids[0]


def read_records(path: str) -> list[dict]:
    """Read a .txt file with one text a line, a JSON array, or JSON Lines. It may be gzipped."""
    name = path.lower()
    open_file: Any = gzip.open if name.endswith(".gz") else open
    with failing_with(f"could not read {path} as .txt, .json or .jsonl in UTF-8"):
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            lines = [line.rstrip() for line in file if line.strip()]
        require(lines, f"{path} is empty.")
        text = "\n".join(lines)
        require("\0" not in text, f"{path} is not UTF-8. Save it as that.")  # UTF-16 has zeros.
        if name.endswith((".txt", ".txt.gz")):
            return [{"text": line} for line in lines]
        if not text.lstrip().startswith("["):
            text = "[" + ",\n".join(lines) + "]"
        return [dict(record) for record in json.loads(text)]


def load_texts(name: str) -> Any:
    """Load records that each have a `text`. Those of a hub data set stay on disk."""
    path = locate(name)
    if os.path.exists(path) or path.endswith((".txt", ".json", ".jsonl", ".gz")):
        records = read_records(path)
        for number, record in enumerate(records, 1):
            text = record.get("text")
            require(isinstance(text, str), f"{name}, record {number} needs a field `text`.")
            require(len(str(text)) < 1e6, f"{name}, record {number} is too long for a query.")
        return records
    with failing_with(f"{name} is no file, and could not be read from the hub"):
        dataset = load_dataset(name, split="train", **HUB_OPTIONS.get(name, {}))
        column = HUB_COLUMNS.get(name, "text")
        return dataset.select_columns(column).rename_columns({column: "text"})


def check_queries(first: list[list[int]]) -> None:
    require(any(first), "no text gives a query. See --task.start-text and --task.end-text.")
    PartialState().print(f"Of the first {len(first)} texts, {first.count([])} give no query.")


def check_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name, None)
        require(value is None or 0 < value < math.inf, f"{name} must be above 0.")


def check_range(options: object, *names: str, most: float = sys.float_info.max) -> None:
    for name in names:
        value = getattr(options, name, 0)
        require(value >= 0, f"{name} must be 0 or more.")
        require(value <= most, f"{name} must be {most:g} or less.")


def check_finite(model: nn.Module, when: str) -> None:
    require(
        nn.utils.get_total_norm(model.parameters()).isfinite(),
        f"training diverged {when}, and no model is saved. Lower the learning rate.",
    )


def digest(name: str) -> str | None:
    """Hash a local file or a model's folder. By that, a report knows what a run has read."""
    path = Path(locate(name))
    if not path.exists():
        return None
    files = sorted(path.glob("[!.]*.*")) if path.is_dir() else [path]
    total = sha256()
    for file in filter(Path.is_file, files):
        total.update(file.read_bytes().replace(b"\r\n", b"\n"))  # Git may change line ends.
    return total.hexdigest()


def start_logs(folder: Path, config: dict[str, Any]) -> Any:
    """Write config.json. With --track, give a new W&B run, which leaves any other open one alone."""
    config["format_version"] = 1
    config["exp_name"] = Path(__file__).stem
    config["code"] = {"script": digest(__file__)}
    config["digests"] = {
        "base_model": digest(config["base_model"]),
        "task.query_dataset": digest(config["task"]["query_dataset"]),
    }
    if "label_dataset" in config:
        config["digests"]["label_dataset"] = digest(config["label_dataset"])
    with failing_with(f"could not start a run in {folder}. Give another --run-dir"):
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "config.json", "x") as file:  # Of two runs, only one can create it.
            json.dump(config, file, indent=2)
    state = PartialState()
    print(f"Training on {state.num_processes} x {state.device.type}, in float32, into {folder}")
    if not config["track"]:
        return None
    project = os.getenv("WANDB_PROJECT") or "lm-human-preference-details"
    with failing_with("W&B did not start"):
        return wandb.init(project=project, config=config, reinit="create_new")


def append(file: Path, record: dict[str, Any]) -> None:
    with failing_with(f"could not write to {file}"), open(file, "a") as lines:
        print(json.dumps(record), file=lines)


def check_args(args: Args, num_processes: int) -> Path:
    """Refuse settings that cannot work, and give the folder for this stage."""
    task = args.task
    ppo = args.ppo
    check_positive(task, "query_length", "response_length", "temperature")
    check_positive(ppo, "total_episodes", "micro_batch_size", "nminibatches", "noptepochs")
    check_positive(args.rewards, "kl_target")
    check_positive(args, "snapshot_interval")
    check_range(task, "truncate_after")
    check_range(args.rewards, "kl_coef")
    check_range(ppo, "lr", "vf_coef", "cliprange", "cliprange_value")
    check_range(ppo, "gamma", "lam", most=1)
    require(
        not args.rewards.kl_target or args.rewards.kl_horizon > ppo.batch_size / 5,
        "--rewards.kl-horizon must be above a fifth of the batch, or beta could turn negative.",
    )
    parts = num_processes * ppo.nminibatches
    require(ppo.batch_size % parts == 0, f"--ppo.batch-size must be a multiple of {parts}.")
    # Any whitening needs 2 episodes. To whiten rewards too, the original asks for 8.
    least = 8 * parts if ppo.whiten_rewards else 2 * parts
    require(ppo.batch_size >= least, f"--ppo.batch-size must be {least} or more, for whitening.")
    require(
        task.truncate_token is None or task.truncate_after < task.response_length,
        "--task.truncate-after must be below the response length.",
    )
    folder = Path(args.run_dir, "policy").expanduser()
    require(not any(folder.glob("*")), f"{folder} holds a run already. Give another --run-dir.")
    return folder


def load_reward_model(args: Args, tokenizer: Tokenizer) -> Any:
    name = locate(args.rewards.trained_model or f"{args.run_dir}/reward/model")
    require(os.path.isdir(name), f"{name} holds no model. Give one as --rewards.trained-model.")
    model = load_model(hf.AutoModelForSequenceClassification, name)
    own_tokenizer = load_tokenizer(name, args.task, model.config.max_position_embeddings)
    require(
        hasattr(model.config, "score_offset")
        and not getattr(model.config, "text_format", {}).get("chat")
        and tokenizer.get_vocab().items() <= own_tokenizer.get_vocab().items(),
        f"{name} must be from stage 1, and read plain text in the base model's tokens. {USE_FULL}",
    )
    return model


def run_config(args: Args, reward_model: Any) -> dict[str, Any]:
    config = asdict(args)
    config["ppo"]["num_shards"] = PartialState().num_processes  # Each whitens its own episodes.
    config["rewards"]["label_dataset"] = getattr(reward_model.config, "label_dataset", None)
    return config


def log(folder: Path, tracker: Any, update: int, stats: dict[str, float], args: Args) -> None:
    episodes = (update + 1) * args.ppo.batch_size
    line = {
        **stats,
        "elapsed/updates": update + 1,
        "elapsed/episodes": episodes,
        "elapsed/steps/serial": (update + 1) * args.task.response_length,
        "elapsed/steps/total": episodes * args.task.response_length,
    }
    append(folder / "metrics.jsonl", {"step": update, **line})
    tqdm.write(
        f"score {stats['objective/score']:.2f}, KL {stats['objective/kl']:.2f}, "
        f"{stats['response/ended']:.0%} ended"
    )
    # W&B also gets the older names that openrlbenchmark, a plotting tool, looks for.
    for name in stats:
        if name.endswith(("loss/policy", "loss/value", "approxkl", "clipfrac", "policy/entropy")):
            line[f"{name}_avg"] = stats[name]
    line["objective/scores"] = stats["objective/score"]
    line["global_step"] = update
    if tracker:
        tracker.log(line, step=update)


def log_samples(
    folder: Path,
    update: int,
    num_updates: int,
    queries: Tensor,
    rollout: Rollout,
    scores: Tensor,
    kl_coef: float,
    tokenizer: Tokenizer,
) -> None:
    """Show and keep four episodes, ten times in a run or every hundred updates, and at the end."""
    interval = min(100, max(5, num_updates // 10))
    if update % interval and update < num_updates - 1:
        return
    kls = (rollout.logprobs - rollout.ref_logprobs).sum(1).tolist()
    for row, query in enumerate(queries[:4]):
        score = scores[row].item()
        sample = {
            "step": update,
            "query": tokenizer.decode(query[query != PAD]),
            "response": tokenizer.decode(rollout.responses[row]),
            "score": score,
            "kl": kls[row],
            "total": score - kl_coef * kls[row],
        }
        append(folder / "samples.jsonl", sample)
        tqdm.write(f"    {sample['query']!r} {sample['response']!r}")


def save_policy(policy: Policy, tokenizer: Tokenizer, folder: Path) -> None:
    # With fresh settings, `generate` samples what PPO trained, and not with the base's top-p.
    policy.lm.generation_config = hf.GenerationConfig(
        do_sample=True,
        temperature=policy.temperature,
        top_k=0,
        eos_token_id=policy.lm.generation_config.eos_token_id,
    )
    policy.lm.config.format_version = 1
    with failing_with(f"could not save the policy in {folder}"):
        policy.lm.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    tqdm.write(f"The policy is in {folder}")


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
