"""Stage 2 of Ziegler et al. 2019 (arXiv:1909.08593): fine-tune a language model by PPO.

    accelerate launch --num_processes 8 lm_human_preference_details/train_policy_accelerate.py
    python lm_human_preference_details/train_policy_accelerate.py --preset demo

This is train_policy.py for long runs, so read that first. Here too, `train` follows the options,
and its six steps follow `train`. A "Detail" is a choice that the paper leaves out, and cites a line
of github.com/openai/lm-human-preferences. Details 30 to 36 are for today's models, and act under
--preset custom. In the paper's presets every `mask` is all ones, and there are no `end_tokens`.

We depart from OpenAI's code in these ways, none of which changes the method:
- The original whitens inside each of its 8 processes, so their number is a hyperparameter. Here it
  is --ppo.num-shards, and any number of processes gives the same run, random draws included.
- Padding is on the left. The original pads on the right, and gets the same numbers.
- The summary presets do not whiten rewards. The original meant that, but its setting fails to load.
- A printed sample's total uses the current KL coefficient, where the original's uses the first.
- OpenAI's book passages are lost, so the style presets read BookCorpus, as the reference curves
  did. The summary presets read the hub's posts and articles, which differ from OpenAI's.

Shapes: B episodes, S shards, M episodes in one shard's minibatch, Q query tokens, C context tokens
(a query with its prefix and suffix), R response tokens, T any tokens, D the width, V vocabulary.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DynamicCache,
    PreTrainedModel,
)
from transformers.activations import NewGELUActivation

from lm_human_preference_details.lib import checks, data, models, runs
from lm_human_preference_details.lib.inputs import PolicyInputs, load_policy_inputs
from lm_human_preference_details.lib.messages import say
from lm_human_preference_details.lib.options import (
    Count,
    Fraction,
    Free,
    NonNegative,
    Positive,
    Whole,
    changed,
)

# ---- Options that both stages share (the same text in both trainers) ----

Preset = Literal["sentiment", "descriptiveness", "tldr", "cnndm", "custom", "demo", "mini"]


@dataclass
class Task:
    """How texts become queries, and how responses are sampled and scored."""

    query_dataset: str | None = "bookcorpus/bookcorpus"
    """a file, a folder of text files, a URL or a hub data set; None: the prompts of the labels"""
    shuffle: bool = True  # shuffle the texts once; otherwise read them in the file's order
    query_length: Count = 64  # tokens in a query, at most
    response_length: Count = 24  # tokens in a response
    start_text: str | None = None  # a query starts after the first occurrence of this one token
    end_text: str | None = None  # a query ends on the last occurrence of this one token
    query_prefix: str = ""  # what the policy reads before each query
    query_suffix: str = ""  # what the policy reads after each query
    truncate_token: int | str | None = "."
    """PPO scores a response up to this token: its text, or its id in the base model's vocabulary"""
    truncate_after: Whole = 16  # the first index at which the truncation token counts
    penalty_reward_value: float | Literal["auto", "lowest"] | None = "auto"
    """the score of a response that does not end; lowest: 1 below its batch's lowest score, and -1
    at most; auto: -1 with our own reward models, and lowest with a function or another classifier
    """
    temperature: Positive = 0.7  # divides the logits
    stop_at_eos: bool = False  # a response ends at its first end token
    chat_template: Literal["auto", "on", "off"] = "off"
    """the models read the base model's chat template; auto: if it has one"""
    special_tokens: bool = False
    """tokenise as the stock tokenizer does, with special tokens and a beginning-of-text token"""
    query_keep: Literal["start", "end"] = "start"  # which end of a long query stays


@dataclass
class CommonArgs:
    preset: Preset = "sentiment"  # the experiment that supplies the defaults; any flag overrides it
    base_model: str = "openai-community/gpt2"  # a causal language model: a hub id or a folder
    run_dir: Free[str | None] = None
    """where results go, or the run to continue; None: a new folder under runs/"""
    seed: int = 1  # fixes every random draw
    exp_name: Free[str | None] = None  # the experiment's name in W&B; None: that of the script
    track: Free[bool] = False  # log to Weights & Biases
    wandb_project_name: Free[str | None] = None
    """the W&B project; None: $WANDB_PROJECT, or else lm-human-preference-details"""
    wandb_entity: Free[str | None] = None  # the W&B team or user
    tf32: bool = False  # let an NVIDIA GPU multiply float32 matrices with 10-bit mantissas
    compile: Free[bool] = False  # run the models through torch.compile
    accept_edits: Free[bool] = False
    """continue a run although its code has been edited, and record that"""
    rename_fields: Free[tuple[str, ...]] = ()
    """OLD=NEW ...: read a file's field OLD as our NEW"""
    task: Task = field(default_factory=Task)


def preset_task(preset: str) -> Task:
    task = Task()
    if preset in ("tldr", "cnndm"):
        task.query_length = 500
        task.response_length = 75
        task.query_suffix = "\n\nTL;DR:"
        task.truncate_token = "\n"
        task.truncate_after = 55
    if preset == "tldr":
        task.query_dataset = "vwxyzjn/summarize_from_feedback_tldr_3_filtered"
    if preset == "cnndm":
        task.query_dataset = "abisee/cnn_dailymail"
        task.end_text = "\n"
        task.query_prefix = "Article:\n\n"
        task.temperature = 0.5
    if preset in ("custom", "demo"):
        task.truncate_token = None
        task.truncate_after = 0
    if preset == "custom":
        task.query_dataset = None
        task.query_length = 256
        task.response_length = 160
        task.stop_at_eos = True
        task.chat_template = "auto"
        task.special_tokens = True
        task.query_keep = "end"
    if preset == "demo":
        task.query_dataset = "demo/prompts.txt"
        task.query_length = 12
        task.response_length = 12
    if preset == "mini":
        task.query_dataset = "mini/queries.txt"
        task.shuffle = False
        task.query_length = 16
        task.response_length = 12
        task.start_text = "."
        task.end_text = "."
        task.truncate_after = 6
    return task


# ---- Options of this stage ----


@dataclass
class Rewards:
    """What the policy is paid, and what it pays for straying from the base model."""

    trained_model: str | None = None
    """a reward model or any classifier; None: this run's, else the task's newest under runs/"""
    kl_coef: NonNegative = 0.15  # beta, the weight of the KL penalty, at the start
    kl_target: Positive | None = 6.0
    """beta is steered toward this KL, in nats a response; None: beta is fixed"""
    kl_horizon: Count = 10000  # the episodes over which beta changes by a fifth or so, at most
    function: str | None = None
    """module:name of a function from (query texts, response texts) to scores, as the reward"""
    good_class: str | None = None
    """of a classifier's two classes, the name of the one to reward; None: the one named positive"""


@dataclass
class PPO:
    """Proximal policy optimisation (Schulman et al. 2017)."""

    total_episodes: Count = 1_000_000  # responses to learn from
    batch_size: Count = 512  # episodes in an update, over all processes
    num_shards: Count = 8
    """slices of a batch that are shuffled and whitened apart; a small batch lowers the default"""
    micro_batch_size: Free[Count | None] = None
    """episodes that a process holds in memory at once; None: what suits the device"""
    sampling_micro_batch_size: Free[Count | None] = None
    """responses that a process samples at once; None: four micro-batches, as no gradient is kept"""
    nminibatches: Count = 1  # optimiser steps in an epoch
    noptepochs: Count = 4  # passes over each batch
    lr: NonNegative = 1e-5  # the learning rate of the first update
    vf_coef: NonNegative = 0.1  # the weight of the value loss
    cliprange: NonNegative = 0.2  # how far a token's probability ratio may gainfully move from 1
    cliprange_value: NonNegative = 0.2  # how far a value may gainfully move from the rollout's
    gamma: Fraction = 1.0  # the discount
    lam: Fraction = 0.95  # lambda, of generalised advantage estimation
    whiten_rewards: bool = True  # scale the rewards of each minibatch to variance 1
    ptx_coef: NonNegative = 0.0  # the weight of InstructGPT's pretraining loss
    ptx_dataset: str | None = None  # the text for that loss


@dataclass
class PolicyArgs:
    rewards: Rewards = field(default_factory=Rewards)
    ppo: PPO = field(default_factory=PPO)
    save_interval: Free[Count | None] = 100  # updates between checkpoints
    use_tensorflow_adam: bool = True  # Adam as in TensorFlow; otherwise as in PyTorch
    num_frozen_layers: Whole = 0
    """leave this many of the lowest layers, and the embeddings below them, as they are"""
    lora_rank: Count | None = None
    """train only low-rank adapters of this rank; they want about ten times the learning rate"""
    frozen_dtype: Literal["float32", "bfloat16"] = "float32"
    """of the reference and reward models; bfloat16 halves their memory, and adds noise to the KL"""
    reward_bits: Literal[8, 4] | None = None
    """hold the reward model quantised; not the reference, whose noise would pass for KL"""
    save_rollouts: bool = False  # write every episode to rollouts.jsonl
    preview_dataset: Free[str | None] = None
    """at the end, show a few of these queries continued before and after training"""
    snapshot_interval: Free[Count | None] = None
    """every this many updates, keep the policy in snapshots/update-N"""
    eval_dataset: str | None = None
    """held-out queries, on which score and KL are logged at the start, each snapshot and the end"""
    initial_policy: str | None = None
    """start from this model, such as a snapshot; the KL is still measured from the base model"""


@dataclass
class Args(PolicyArgs, CommonArgs):
    """Fine-tune a language model against a reward model, by PPO."""

    def further_defaults(self) -> "Args":
        return changed(self, {"ppo.num_shards": default_shards(self.ppo, self.run_dir)})


def default_shards(ppo: PPO, run_dir: str | None) -> int:
    """Give as many of the preset's shards as the batch allows. A stored run keeps its own."""
    if stored := runs.stored_options(run_dir, "policy").get("ppo.num_shards"):
        return stored
    minibatch_size = ppo.batch_size // max(1, ppo.nminibatches)
    least = 8 if ppo.whiten_rewards else 2  # Whitening needs this many episodes in a shard.
    for S in range(ppo.num_shards, 1, -1):
        if minibatch_size % S == 0 and minibatch_size >= least * S:
            return S
    return 1


def preset_args(preset: Any = "sentiment") -> Args:
    args = Args(preset=preset, task=preset_task(preset))
    if preset in ("tldr", "cnndm"):
        args.rewards.kl_coef = 0.03 if preset == "tldr" else 0.01
        args.rewards.kl_target = None
        args.ppo = PPO(batch_size=32, lr=2e-6, whiten_rewards=False)
    if preset == "custom":
        # Detail 33: rewards are not whitened. That would put their mean back on every token, which
        # is a hidden bonus or penalty for length once lengths differ.
        args.ppo = PPO(whiten_rewards=False)
    if preset == "demo":
        args.base_model = "distilbert/distilgpt2"
        args.preview_dataset = "demo/unseen_prompts.txt"
        args.ppo = PPO(total_episodes=640, batch_size=32, num_shards=4, noptepochs=2, lr=1e-4)
    if preset == "mini":
        args.base_model = "mini/model"
        args.rewards = Rewards(kl_target=4.0, kl_horizon=300)
        args.ppo = PPO(total_episodes=2400, batch_size=16, num_shards=1, lr=2.5e-4)
    return args


# ---- The algorithm ----


def train(args: Args) -> Path:
    """Train the policy, or continue training it, and return its folder."""
    accelerator = runs.connect(tf32=args.tf32)
    torch.manual_seed(args.seed)  # We draw nothing from this generator, but an edit of yours may.
    inputs = load_policy_inputs(args, preset_args, accelerator)
    args = inputs.args  # Every option that was left open now has its value.
    stream = QueryStream(inputs.texts, args.task, accelerator.device)
    monitor = Monitor(inputs, accelerator)
    with runs.Run("policy", args, accelerator, inputs) as run:
        if run.finished:
            return run.model_dir
        policy, ref_lm, scorer = load_models(inputs, accelerator)  # pi, rho and r
        parameters = trainable_parameters(policy, policy.lm.base_model, args.num_frozen_layers)
        optimizer = torch.optim.Adam(parameters, fused=True)
        state = run.start(policy, optimizer) or {}  # A run that continues has one.
        kl_coef = state.get("kl_coef", args.rewards.kl_coef)  # This is beta.
        stream.position = state.get("query_position", 0)
        monitor.start(run, policy, ref_lm, scorer)

        ppo = args.ppo
        task = args.task
        # Detail 29: the number of updates rounds up, and the learning rate falls in a line over
        # them. See OpenAI's train_policy.py:78.
        num_updates = math.ceil(ppo.total_episodes / ppo.batch_size)
        for update in run.steps(num_updates):
            lr = ppo.lr * (1 - update / num_updates)

            # 1. Sample a response to each query.
            queries, contexts, prompts = stream.next_batch(ppo.batch_size)
            key = (args.seed, "rollout", update)
            noise = gumbel_noise(policy.lm, ppo.batch_size, task.response_length, *key)
            rollout = collect_rollout(policy, ref_lm, contexts, noise, args, accelerator)

            # 2. Score each episode.
            scores = score_responses(scorer, queries, rollout.responses, task, prompts)

            # 3. Turn the scores into a reward for each token.
            rewards = shape_rewards(scores, rollout, kl_coef)

            step_stats: list[dict[str, Tensor]] = []
            for rows in minibatches(ppo, args.seed, update, accelerator.device):  # (M, S)
                minibatch = rollout[rows]

                # 4. Estimate each token's advantage: how far the rewards beat their forecast.
                advantages, returns = advantages_and_returns(
                    rewards[rows], minibatch.values, ppo, minibatch.mask
                )

                # 5. Compute the loss, and its gradient.
                stats = backward_loss(policy, minibatch, advantages, returns, args, accelerator)
                if texts := inputs.ptx_texts:  # An option adds a loss on ordinary text.
                    step = (update, len(step_stats))
                    stats["ptx/loss"] = backward_ptx_loss(policy.lm, texts, step, args, accelerator)
                step_stats.append(stats)

                # 6. Take a step.
                adam_step(optimizer, lr, args.use_tensorflow_adam, accelerator)

            # Report the update, and steer beta.
            metrics = statistics(update, rollout, scores, kl_coef, step_stats, policy.end_tokens)
            metrics["lr"] = lr
            monitor.report(update, metrics, prompts, queries, rollout, scores, rewards)
            kl_coef = adapt_kl_coef(kl_coef, rollout.kl.mean().item(), args)
            run.end_step(update, {"kl_coef": kl_coef, "query_position": stream.position})

        monitor.finish()
        runs.save_language_model(run, policy.lm, inputs.tokenizer, task.temperature)
        return run.model_dir


# ---- 1. Sample: the policy answers a batch of queries ----


class Policy(nn.Module):
    """A language model with a value head, which forecasts the reward still to come."""

    def __init__(self, lm: PreTrainedModel, end_tokens: Sequence[int] = ()) -> None:
        super().__init__()
        self.lm = lm
        self.end_tokens = end_tokens
        # Detail 17: the value head starts at zero. See OpenAI's model.py:368.
        width = lm.get_output_embeddings().in_features
        self.value_head = nn.Linear(width, 1, device=lm.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def values(self, hidden: Tensor) -> Tensor:
        # Detail 18: the policy and the value share the transformer, so the value loss trains it
        # too. See OpenAI's policy.py:26.
        return self.value_head(hidden).squeeze(-1)


@dataclass
class Rollout:
    """A batch of episodes, with the numbers that they had before the policy learned from them."""

    contexts: Tensor  # (B, C)
    responses: Tensor  # (B, R)
    logprobs: Tensor  # (B, R), under pi
    ref_logprobs: Tensor  # (B, R), under rho
    values: Tensor  # (B, R)
    mask: Tensor  # (B, R), true up to an episode's end, after which the numbers are 0

    @property
    def kl(self) -> Tensor:
        """Give log(pi(y | x) / rho(y | x)), whose mean estimates KL(pi, rho). (B,)"""
        return (self.logprobs - self.ref_logprobs).sum(1)

    def __getitem__(self, index: Any) -> "Rollout":
        return Rollout(*(tensor[index] for tensor in vars(self).values()))

    def without_shards(self) -> "Rollout":
        """(M, S, ...) -> (M * S, ...)"""
        return Rollout(*(tensor.flatten(0, 1) for tensor in vars(self).values()))


@torch.no_grad()
def collect_rollout(
    policy: Policy,
    ref_lm: PreTrainedModel,
    contexts: Tensor,
    noise: Tensor,
    args: Args,
    accelerator: Accelerator,
) -> Rollout:
    """Sample a response to each context. Each process does its share, and gets the whole batch."""
    ppo = args.ppo
    temperature = args.task.temperature
    responses = contexts.new_zeros(noise.shape[:2])
    logprobs, values, ref_logprobs = noise.new_zeros(3, *responses.shape)
    # The policy's numbers are kept from sampling, which saves a pass.
    for rows, part in micro_batches(contexts, ppo.sampling_micro_batch_size, accelerator):
        responses[rows], logprobs[rows], hidden = sample_responses(
            policy.lm, part, noise[rows], temperature, policy.end_tokens
        )
        values[rows] = policy.values(hidden)

    for rows, part, R in episode_batches(contexts, responses, ppo.micro_batch_size, accelerator):
        answers = responses[rows, :R]
        ref_logprobs[rows, :R], _, _ = read_responses(ref_lm, part, answers, temperature)
        if args.tf32 or accelerator.mixed_precision != "no":
            # In low precision the sampler rounds otherwise than a full pass does, and PPO would
            # take that for learning. To read the responses again costs 7% more arithmetic.
            logprobs[rows, :R], _, hidden = read_responses(policy.lm, part, answers, temperature)
            values[rows, :R] = policy.values(hidden)

    # The rows of other processes are still zeros, so a sum joins the shares.
    shares = [responses, logprobs, values, ref_logprobs]
    responses, logprobs, values, ref_logprobs = accelerator.reduce(shares, "sum")
    mask = responses != PAD
    return Rollout(
        contexts=contexts,
        responses=responses,
        logprobs=logprobs * mask,
        ref_logprobs=ref_logprobs * mask,
        values=values * mask,
        mask=mask,
    )


def episode_batches(
    contexts: Tensor,
    responses: Tensor,
    size: int | None,
    accelerator: Accelerator,
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Give `micro_batches` of episodes: row numbers, contexts and the longest response's length."""
    episodes = torch.cat([contexts, responses], 1)
    parts = [rows for rows, _ in micro_batches(episodes, size, accelerator)]
    context_lengths = (contexts != PAD).sum(1)
    response_lengths = (responses != PAD).sum(1)
    lengths = torch.stack([context_lengths, response_lengths], 1)  # (B, 2)
    widths = torch.stack([lengths[rows].amax(0) for rows in parts])
    for rows, (C, R) in zip(parts, widths.tolist(), strict=True):
        yield rows, contexts[rows, -C:], R


def read_responses(
    lm: PreTrainedModel,
    contexts: Tensor,
    responses: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the responses' log-probabilities (B, R), the distributions (B, R, V) and the states."""
    hidden = response_states(lm, contexts, responses)
    distributions = next_token_logprobs(lm, hidden, temperature)
    tokens = responses[..., None].clamp(min=0)  # PAD is -1, and any valid id can stand for it.
    logprobs = distributions.gather(2, tokens).squeeze(2)
    return logprobs, distributions, hidden


def response_states(lm: PreTrainedModel, contexts: Tensor, responses: Tensor) -> Tensor:
    """Give the state that each token of the responses was drawn from. (B, R, D)"""
    # A state predicts the next token, so the last token is never read.
    tokens = torch.cat([contexts, responses[:, :-1]], 1)
    hidden = hidden_states(lm.base_model, tokens, visible_tokens(tokens))
    return hidden[:, -responses.shape[1] :]


def next_token_logprobs(lm: PreTrainedModel, hidden: Tensor, temperature: float) -> Tensor:
    """(..., D) -> (..., V)"""
    output_layer = OutputLayer(lm, temperature)
    return output_layer(hidden)[..., : lm.config.vocab_size]


# ---- 2. Score: the reward model judges each episode ----


def score_responses(
    scorer: Callable[..., Tensor],
    queries: Tensor,
    responses: Tensor,
    task: Task,
    prompts: data.Prompts | None = None,
) -> Tensor:
    """Give each episode's score r(x, y). (B,)"""
    truncated, ended = truncate_responses(responses, task, prompts)
    scores = scorer(queries, truncated, prompts)
    checks.check_finite("a score", scores)
    penalty: Any = task.penalty_reward_value
    if penalty is None:
        return scores
    if penalty == "lowest":
        # A function or an outside classifier has a scale of its own, on which -1 may be high.
        penalty = (scores.min() - 1).clamp(max=-1)
    # Detail 20: people judged only responses that had ended, so any other gets a low score.
    # See OpenAI's lm_tasks.py:58.
    return torch.where(ended, scores, penalty)


def truncate_responses(
    responses: Tensor,
    task: Task,
    prompts: data.Prompts | None = None,
) -> tuple[Tensor, Tensor]:
    """Give the responses as the reward model reads them (B, R), and whether each has ended (B,)."""
    ended = responses.new_ones(len(responses), dtype=torch.bool)
    if prompts and prompts.format.chat and task.stop_at_eos:
        # Detail 36: in a chat, a reply must end its turn. A base model's continuation seldom ends,
        # and need not.
        ended = ended & has_ended(responses, prompts.format.end_tokens)
    if task.truncate_token is None:
        return responses, ended
    # Detail 19: the reward model reads a response only up to a full stop. The KL and the losses
    # still cover all R tokens. See OpenAI's lm_tasks.py:39.
    is_end = responses == int(task.truncate_token)
    is_end[:, : task.truncate_after] = False
    earlier_ends = is_end.cumsum(1) - is_end.long()  # A token does not count itself.
    truncated = responses.masked_fill(earlier_ends > 0, PAD)
    return truncated, ended & is_end.any(1)


def has_ended(responses: Tensor, end_tokens: Sequence[int]) -> Tensor:
    return torch.isin(responses, responses.new_tensor(end_tokens)).any(1)


class Scorer:
    """A frozen reward model. It is one from stage 1, or any other classifier."""

    def __init__(
        self,
        name: str,
        tokenizer: data.Tokenizer,
        size: int | None,
        accelerator: Accelerator,
        dtype: str = "float32",
        good_class: str | None = None,
    ) -> None:
        self.model = load_model(AutoModelForSequenceClassification, name, accelerator, dtype)
        self.tokenizer = tokenizer
        self.size = size
        self.accelerator = accelerator
        self.format = models.load_reward_format(name, tokenizer)  # None unless it is from stage 1
        self.own_tokenizer = None if self.format else models.load_tokenizer(name)
        self.good = models.good_class_index(self.model.config, good_class)
        self.stats: dict[str, int] = {}  # These describe the last batch.

    @torch.no_grad()
    def __call__(
        self,
        queries: Tensor,
        responses: Tensor,
        prompts: data.Prompts | None = None,
    ) -> Tensor:
        """(B, Q), (B, R) -> (B,)"""
        model = self.model
        prompts = prompts or data.Prompts(data.TextFormat(self.tokenizer))
        # Detail 35: with today's formats a response is decoded, and then encoded just as a label
        # is. The reward model has seen only the tokenizer's own spelling of a text.
        tokens = pad_left(prompts.rows(queries, responses, self.format), queries.device)
        if tokenizer := self.own_tokenizer:
            pairs = prompts.as_label(queries, responses)
            texts = data.classifier_inputs(model, tokenizer, pairs, prompts.format.date)
            self.stats["objective/texts_cut"] = data.count_too_long(model, tokenizer, texts)
        scores = torch.zeros(len(tokens), device=tokens.device)
        for rows, part in micro_batches(tokens, self.size, self.accelerator):
            if tokenizer:
                part_texts = [texts[row] for row in rows.tolist()]
                scores[rows] = classifier_scores(model, tokenizer, part_texts, self.good)
            else:
                # Detail 11: the score is read at the last token, the only one that has seen all
                # the others. See OpenAI's rewards.py:47.
                last_state = hidden_states(model.base_model, part, visible_tokens(part))[:, -1]
                logits = linear(model.score, last_state).squeeze(1)
                scores[rows] = logits + model.config.score_offset  # That is stage 1's bias.
        return self.accelerator.reduce(scores, "sum")


# ---- 3. Rewards: the score, less the price of straying from the base model ----


def shape_rewards(scores: Tensor, rollout: Rollout, kl_coef: float) -> Tensor:
    """Spread the paper's equation 2 over the tokens of a response. (B,) -> (B, R)"""
    # Detail 21: each token pays its own part of the KL penalty, and the score comes with the last
    # token. See OpenAI's train_policy.py:149.
    rewards = -kl_coef * (rollout.logprobs - rollout.ref_logprobs) * rollout.mask
    # Detail 31: the last token of an episode that ends is its end token. One slot further on, the
    # score would be masked.
    last = rollout.mask.sum(1) - 1
    rows = torch.arange(len(scores), device=scores.device)
    rewards[rows, last] += scores
    return rewards


# ---- 4. Advantages: how much better than forecast each token turned out ----


def minibatches(ppo: PPO, seed: int, update: int, device: torch.device) -> Iterator[Tensor]:
    """Give the rows (M, S) that each step learns from. Shard s owns rows s, s + S, s + 2S, ..."""
    S = ppo.num_shards
    for epoch in range(ppo.noptepochs):
        # Detail 22: in every epoch, each shard shuffles its own episodes anew, and a step takes
        # the next slice of every shard. See OpenAI's train_policy.py:184.
        orders = []
        for s in range(S):
            order = shuffled(ppo.batch_size // S, seed, "minibatches", update, epoch, s)
            orders.append(order * S + s)
        for rows in np.split(np.stack(orders, 1), ppo.nminibatches):
            in_order = np.sort(rows, 0)  # Within a step, the order changes only the rounding.
            yield torch.tensor(in_order, device=device).long()


def advantages_and_returns(
    rewards: Tensor,
    values: Tensor,
    ppo: PPO,
    mask: Tensor,
) -> tuple[Tensor, Tensor]:
    """Give what the policy learns from, and what the value head should have said. (M, S, R)"""
    if ppo.whiten_rewards:
        # Detail 24: the rewards get variance 1, so that the value's targets stay on one scale. As
        # in the original, they get their mean back. See OpenAI's train_policy.py:325.
        rewards = whiten(rewards, mask, keep_mean=True)
    advantages = estimate_advantages(rewards, values, ppo.gamma, ppo.lam)
    returns = values + advantages  # This is the forecast, corrected by what happened.
    # Detail 25: the advantages are always whitened, so that the size of a step does not depend on
    # the size of the rewards. See OpenAI's train_policy.py:338.
    advantages = whiten(advantages, mask)
    return advantages, returns


def estimate_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Do generalised advantage estimation (GAE). All tensors are (M, S, R), and 0 past an end."""
    next_values = F.pad(values[..., 1:], (0, 1))  # Nothing follows the last token.
    td_errors = rewards + gamma * next_values - values
    # A token's advantage is its own error, plus a fading share of the later ones.
    advantages = td_errors.clone()
    for t in reversed(range(rewards.shape[-1] - 1)):
        advantages[..., t] += gamma * lam * advantages[..., t + 1]
    return advantages


def whiten(x: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Shift and scale each shard's real tokens to mean 0 and variance 1. (M, S, R)"""
    variance, mean = moments(x, mask)
    whitened = (x - mean) * torch.rsqrt(variance + 1e-8)
    if keep_mean:
        whitened = whitened + mean
    return whitened * mask


def moments(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Give the variance and the mean of each shard's real tokens. (M, S, R) -> (1, S, 1)"""
    # Detail 23: one mean and one variance cover all episodes and tokens of a shard's minibatch.
    # The variance divides by n, and not by n - 1. See OpenAI's core.py:336.
    total = partial(torch.sum, dim=(0, 2), keepdim=True)
    mean = total(x * mask) / total(mask)
    variance = total((x - mean) ** 2 * mask) / total(mask)
    return variance, mean


# ---- 5. Loss: make good tokens likelier, and forecast better ----


def ppo_loss(
    logprobs: Tensor,
    values: Tensor,
    old: Rollout,
    advantages: Tensor,
    returns: Tensor,
    ppo: PPO,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Give each token's loss, and its statistics. All tensors are (B, R)."""
    pg_loss, pg_is_clipped = policy_loss(logprobs, old.logprobs, advantages, ppo.cliprange)
    vf_loss, vf_is_clipped = value_loss(values, old.values, returns, ppo.cliprange_value)
    loss = pg_loss + ppo.vf_coef * vf_loss  # pg is policy gradient, and vf is value function.

    # The rest is only logged, under the original's names.
    stats = {
        "ppo/loss/policy": pg_loss,
        "ppo/loss/value": vf_loss,
        "ppo/loss/total": loss,
        "ppo/policy/approxkl": 0.5 * (logprobs - old.logprobs) ** 2,
        "ppo/policy/clipfrac": pg_is_clipped,
        "ppo/val/vpred": values,
        "ppo/val/error": (values - returns) ** 2,
        "ppo/val/clipfrac": vf_is_clipped,
    }
    return loss, stats


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    cliprange: float,
) -> tuple[Tensor, Tensor]:
    """Give PPO's loss for each token, and whether it is clipped."""
    # Detail 26: every token is an action, with its own ratio and its own clip. There is no entropy
    # bonus. See OpenAI's train_policy.py:350.
    ratio = (logprobs - old_logprobs).exp()  # This is new probability / old probability.
    clipped_ratio = ratio.clamp(1 - cliprange, 1 + cliprange)
    plain_loss = -advantages * ratio
    clipped_loss = -advantages * clipped_ratio
    loss = torch.maximum(plain_loss, clipped_loss)
    return loss, clipped_loss > plain_loss


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    cliprange: float,
) -> tuple[Tensor, Tensor]:
    """Give half the squared error of each token's value, and whether it is clipped."""
    # Detail 27: the value is clipped too. Once it is `cliprange` away from its old value, it gains
    # nothing from moving closer to its return. See OpenAI's train_policy.py:343.
    clipped_values = values.clamp(old_values - cliprange, old_values + cliprange)
    plain_error = (values - returns) ** 2
    clipped_error = (clipped_values - returns) ** 2
    loss = 0.5 * torch.maximum(plain_error, clipped_error)
    return loss, clipped_error > plain_error


def backward_loss(
    policy: Policy,
    minibatch: Rollout,
    advantages: Tensor,
    returns: Tensor,
    args: Args,
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    """Add up this process's part of the gradient of `ppo_loss`. Give each shard's statistics."""
    M, S, _ = returns.shape
    stats = {}
    for name, x in {"ppo/returns": returns, "ppo/val": minibatch.values}.items():
        variance, mean = moments(x, minibatch.mask)
        stats[f"{name}/var"] = variance.flatten()
        stats[f"{name}/mean"] = mean.flatten()

    # Shards matter no more from here on.
    batch = minibatch.without_shards()
    advantages = advantages.flatten(0, 1)
    returns = returns.flatten(0, 1)
    num_tokens = batch.mask.sum()
    episode_stats: dict[str, Tensor] = defaultdict(lambda: returns.new_zeros(M * S))
    read = logprobs_and_entropies
    if args.compile:
        read = torch.compile(read, dynamic=True)
    size = args.ppo.micro_batch_size
    for rows, contexts, R in episode_batches(batch.contexts, batch.responses, size, accelerator):
        old = batch[rows, :R]
        hidden = response_states(policy.lm, contexts, old.responses)
        logprobs, entropies = read(policy.lm, hidden, old.responses, args.task.temperature)
        # If you add these entropies to the loss, this tells you that they have no gradient.
        entropies.requires_grad_().register_hook(no_entropy_gradient)
        losses, token_stats = ppo_loss(
            logprobs * old.mask,
            policy.values(hidden),
            old,
            advantages[rows, :R],
            returns[rows, :R],
            args.ppo,
        )
        # Detail 32: the mean is over the real tokens of the whole minibatch. A mean within each
        # micro-batch or process would weigh a token by the company that it happens to keep.
        loss = (losses * old.mask).sum() / num_tokens
        loss.backward()
        token_stats["ppo/policy/entropy"] = entropies
        for name, x in token_stats.items():
            episode_stats[name][rows] = (x.detach().float() * old.mask).sum(1)

    by_episode = accelerator.reduce(torch.stack(list(episode_stats.values())), "sum")
    # Each shard's sum is divided by the mean number of tokens in a shard.
    by_shard = by_episode.view(-1, M, S).sum(1) * S / num_tokens
    return stats | dict(zip(episode_stats, by_shard, strict=True))


def logprobs_and_entropies(
    lm: PreTrainedModel,
    hidden: Tensor,
    responses: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Give each token's log-probability and entropy, as train_policy.py's `Policy` does. (B, R)

    The rest is only a way to save memory. For the paper's batch a tensor (B, R, V) takes 2.5 GB,
    and autograd would make several. So we write the gradient ourselves. With logits z,

        log p(token) = z[token] - logsumexp(z), whose gradient in z is one_hot(token) - p.

    If p is held fixed, that is also the gradient of the token's *lead*, z[token] - sum(p * z).
    And the entropy, which is logsumexp(z) - sum(p * z), is the lead less log p(token).
    """
    layer = OutputLayer(lm, temperature)
    tokens = responses[..., None].clamp(min=0)
    with torch.no_grad():
        distributions = layer(hidden)  # (B, R, V)
        logprobs = distributions.gather(2, tokens)  # (B, R, 1)
        excess = distributions.exp_().scatter_(2, tokens, logprobs.expm1())  # p - one_hot(token)
    direction = excess.to(layer.weight.dtype) @ layer.weight  # (B, R, D)
    lead = -(direction * hidden.float()).sum(2) / temperature
    bias = lm.get_output_embeddings().bias
    if bias is not None:
        lead = lead - excess[..., : len(bias)] @ bias / temperature
    gradient = lead - lead.detach()  # This is zero, with the gradient of the lead.
    logprobs = logprobs.squeeze(2)
    return logprobs + gradient, lead.detach() - logprobs


def no_entropy_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "these entropies have no gradient. Take them from `read_responses`, or edit "
        "train_policy.py."
    )


# ---- 6. Step: Adam, as TensorFlow has it (the same text in both trainers) ----


def adam_step(
    optimizer: torch.optim.Adam,
    lr: float,
    tensorflow_style: bool,
    accelerator: Accelerator,
) -> None:
    """Take one step at the rate `lr`, with no clipping, weight decay or warm-up."""
    settings = optimizer.param_groups[0]
    # A weight with no gradient stays as it is. All processes must agree on which those are.
    parameters = [parameter for parameter in settings["params"] if parameter.grad is not None]
    if accelerator.num_processes > 1:
        add_up_gradients(parameters)
    gradients = [parameter.grad for parameter in parameters]
    checks.check_finite("the gradient", nn.utils.get_total_norm(gradients))
    # Detail 8: TensorFlow's Adam adds epsilon to sqrt(v) before the bias correction, and PyTorch's
    # after it. That is PyTorch's Adam with a larger epsilon early on (32 times at t = 1), and so
    # smaller first steps. See OpenAI's core.py:627.
    steps_taken = [state["step"] for state in optimizer.state.values()]  # for each weight
    t = int(torch.stack(steps_taken).max()) + 1 if steps_taken else 1
    correction = math.sqrt(1 - settings["betas"][1] ** t)
    settings["eps"] = 1e-5 / correction if tensorflow_style else 1e-5
    settings["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


def add_up_gradients(parameters: list[Any]) -> None:
    """Sum over the processes. Each divided its loss by the count of all, so this is a mean."""
    gradients = [parameter.grad.flatten() for parameter in parameters]
    summed = torch.cat(gradients)  # One exchange serves all the parameters.
    torch.distributed.all_reduce(summed)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, gradient in zip(parameters, summed.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)


# ---- After the steps: measure the update, and steer beta ----


def statistics(
    update: int,
    rollout: Rollout,
    scores: Tensor,
    kl_coef: float,
    step_stats: list[dict[str, Tensor]],
    end_tokens: Sequence[int],
) -> dict[str, Any]:
    """Give the update's numbers, as means over its steps and shards, under the original's names."""
    B, R = rollout.responses.shape
    kl = rollout.kl.mean()
    stats: dict[str, Any] = {
        "objective/score": scores.mean(),
        "objective/kl": kl,
        "objective/kl_coef": kl_coef,
        "objective/score_total": scores.mean() - kl_coef * kl,
        "objective/entropy": -rollout.logprobs.sum(1).mean(),
    }
    for name in step_stats[0]:
        stats[name] = torch.stack([step[name] for step in step_stats]).mean()
    stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / stats["ppo/returns/var"]
    stats["elapsed/updates"] = update + 1
    stats["elapsed/episodes"] = (update + 1) * B
    if end_tokens:
        stats["response/length"] = rollout.mask.sum(1).float().mean()
        stats["response/ended"] = has_ended(rollout.responses, end_tokens).float().mean()
    else:  # Every response has R tokens.
        stats["elapsed/steps/serial"] = (update + 1) * R
        stats["elapsed/steps/total"] = (update + 1) * B * R
    return stats


def adapt_kl_coef(kl_coef: float, kl: float, args: Args) -> float:
    """Raise beta if the KL is above its target, and lower it if not (the paper's section 2.2)."""
    if args.rewards.kl_target is None:
        return kl_coef
    error = kl / args.rewards.kl_target - 1
    clipped_error = min(max(error, -0.2), 0.2)
    # Detail 28: the change is in proportion to the episodes seen, so beta moves at one pace for
    # any batch size. All processes see the whole batch's KL. See OpenAI's train_policy.py:120.
    return kl_coef * (1 + clipped_error * args.ppo.batch_size / args.rewards.kl_horizon)


# ---- Queries and sampling (the same text in both trainers) ----

PAD = -1  # No vocabulary has this id, so no real token can be taken for padding.


class QueryStream:
    """The task's queries, for ever. A text is tokenised when its turn comes."""

    def __init__(self, texts: data.Texts, task: Task, device: torch.device) -> None:
        self.texts = texts
        self.length = task.query_length
        self.device = device
        self.start_token = data.token_id(texts.tokenizer, task.start_text)
        self.end_token = data.token_id(texts.tokenizer, task.end_text)
        self.affixes = (task.query_prefix, task.query_suffix)
        self.prefix, self.suffix = data.encode(texts.tokenizer, self.affixes)
        # Detail 2: the texts are shuffled once, whatever the seed, and each pass repeats that
        # order. So all runs answer the same queries. See OpenAI's datasets.py:33.
        if task.shuffle:
            self.order = shuffled(len(texts), "queries")
        else:
            self.order = np.arange(len(texts), dtype=np.int32)
        self.position = 0
        checks.check_queries(self.query_at, texts, task)
        texts.counts.clear()

    def next_batch(self, size: int) -> tuple[Tensor, Tensor, data.Prompts]:
        """Give the next queries (B, Q), the policy's contexts (B, C), and the texts behind them."""
        taken: list[tuple[int, list[int]]] = []
        while missing := size - len(taken):
            for number, query in self.queries_at(self.position, missing):
                if query:
                    taken.append((number, query))
            self.position += missing
        queries = [query for _, query in taken]
        prompts = self.texts.prompts([number for number, _ in taken])
        # Detail 3: a context is the query between a prefix and a suffix, such as "TL;DR:". The
        # reward model reads the bare query, as its labels had it. See OpenAI's lm_tasks.py:73.
        contexts = [self.prefix + query + self.suffix for query in queries]
        if self.texts.format.special_tokens and any(self.affixes):
            # Detail 34: today's models read the ids that their stock tokenizer or chat template
            # gives for the whole text, as they will in use. A bare query is that already.
            contexts = prompts.contexts(queries, *self.affixes)
        return pad_left(queries, self.device), pad_left(contexts, self.device), prompts

    def queries_at(self, position: int, count: int) -> list[tuple[int, list[int]]]:
        """Give the number of each of `count` texts, and its query."""
        positions = (position + np.arange(count)) % len(self.order)
        numbers = self.order[positions].tolist()
        queries = []
        for tokens in self.texts.tokens(numbers):
            query = make_query(tokens, self.length, self.start_token, self.end_token)
            self.texts.count(tokens, query)
            if query and self.start_token is not None:  # The opening token was trimmed too.
                query = self.texts.format.with_beginning(query)
            queries.append(query)
        return list(zip(numbers, queries, strict=True))

    def query_at(self, position: int) -> list[int]:
        _, query = self.queries_at(position, 1)[0]
        return query


def make_query(
    tokens: list[int],
    length: int,
    start_token: int | None,
    end_token: int | None,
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
            tokens.pop()
    return tokens


def pad_left(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    lengths = np.array([len(row) for row in rows])
    width = lengths.max()
    is_real = np.arange(width, 0, -1) <= lengths[:, None]
    padded = np.full(is_real.shape, PAD, np.int64)
    padded[is_real] = np.fromiter(chain(*rows), np.int64)
    return torch.tensor(padded, device=device)


def micro_batches(
    tokens: Tensor,
    size: int | None,
    accelerator: Accelerator,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Give this process its share of `tokens` (B, T), `size` rows at a time, with their numbers.

    Rows of like length go together, and lose the padding that they share on the left. Callers
    write each row's result into zeros, so a sum over processes gives all of them the whole batch.
    """
    all_rows = torch.arange(len(tokens), device=tokens.device)
    mine = all_rows[accelerator.process_index :: accelerator.num_processes]
    lengths = (tokens[mine] != PAD).sum(1)
    lengths, order = lengths.sort(descending=True, stable=True)
    size = size or len(tokens)
    widths = lengths[::size].tolist()  # The first row of a micro-batch is its longest.
    for rows, width in zip(mine[order].split(size), widths, strict=False):
        yield rows, tokens[rows, -width:]


def sample_responses(
    lm: PreTrainedModel,
    contexts: Tensor,
    noise: Tensor,
    temperature: float,
    end_tokens: Sequence[int] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Give responses (B, R), their log-probabilities, and the states they came from (B, R, D)."""
    B, R = noise.shape[:2]
    output_layer = OutputLayer(lm, temperature)
    responses = contexts.new_full((B, R), PAD)
    logprobs = noise.new_zeros(B, R)
    states = noise.new_zeros(B, R, output_layer.weight.shape[1])
    rows = torch.arange(B, device=noise.device)  # These episodes have not ended.
    tokens = contexts
    cache = DynamicCache()
    cached = 0
    # Detail 7: we always draw R tokens from the full softmax, with no top-k and no stop at the
    # end-of-text token. See OpenAI's language/sample.py:58.
    for t in range(R):
        visible = visible_tokens(tokens, cached)
        hidden = hidden_states(lm.base_model, tokens[:, cached:], visible, cache)[:, -1]  # (B, D)
        distribution = output_layer(hidden)  # (B, V)
        token = draw_tokens(distribution, noise[rows, t])  # (B,)
        responses[rows, t] = token
        states[rows, t] = hidden.float()
        logprobs[rows, t] = distribution.gather(1, token[:, None]).squeeze(1)
        cached = tokens.shape[1]
        tokens = torch.cat([tokens, token[:, None]], 1)
        # Detail 30: with `end_tokens`, an episode ends on the first of them, and leaves the batch.
        # It keeps PAD and zeros from there on, or an invented next turn would be trained on.
        if end_tokens:  # Without them, this loop never waits for the device.
            going = ~torch.isin(token, token.new_tensor(end_tokens))
            if not going.all():
                rows = rows[going]
                if not len(rows):
                    break
                tokens = tokens[going]
                cache.batch_select_indices(going)
    return responses, logprobs, states


def draw_tokens(logprobs: Tensor, noise: Tensor) -> Tensor:
    """Draw one token a row, as `torch.multinomial` would, but from the episode's own noise.

    The argmax of log-probabilities plus Gumbel noise is an exact draw from their softmax. To draw
    one of K groups of tokens, and then a token in it, takes 2K random numbers in place of V.
    """
    B, _, K = noise.shape
    spare = K * K - logprobs.shape[1]
    groups = F.pad(logprobs, (0, spare), value=-math.inf).view(B, K, K)
    group = (groups.logsumexp(-1) + noise[:, 0]).argmax(-1)  # (B,)
    members = groups[torch.arange(B, device=group.device), group]  # (B, K)
    member = (members + noise[:, 1]).argmax(-1)  # (B,)
    return group * K + member


def gumbel_noise(lm: PreTrainedModel, episodes: int, length: int, *key: object) -> Tensor:
    """Give all the randomness that `draw_tokens` needs for a batch. (B, R, 2, K), K * K >= V"""
    K = math.ceil(math.sqrt(lm.config.vocab_size))
    generator = torch.Generator(lm.device).manual_seed(seed_for(*key))
    uniform = torch.rand(episodes, length, 2, K, generator=generator, device=lm.device)
    return -(-uniform.log()).log()


def shuffled(n: int, *key: object) -> np.ndarray:
    order = np.arange(n, dtype=np.int32)  # BookCorpus has 74 million rows, so the width counts.
    np.random.default_rng(seed_for(*key)).shuffle(order)
    return order


def seed_for(*key: object) -> int:
    """Each random draw has a key such as (seed, "rollout", update), and depends on nothing else.

    So a run is the same on any number of processes, and a checkpoint needs no generator's state.
    """
    return random.Random(repr(key)).getrandbits(63)


# ---- Running the models (the same text in both trainers) ----


def hidden_states(
    transformer: Any,
    tokens: Tensor,
    visible: Tensor,
    cache: DynamicCache | None = None,
) -> Tensor:
    """Run the transformer, up to and with its final norm. (B, T) -> (B, T, D)"""
    # Detail 5: padding is masked and takes up no position, so it changes no result. A token's
    # position is the number of tokens that it sees before it. See OpenAI's model.py:265.
    positions = visible.sum(-1) - 1
    dtype = transformer.dtype
    mask = torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)
    output = transformer(
        input_ids=tokens.clamp(min=0),
        position_ids=positions,
        attention_mask=mask[:, None],
        cache=cache,
        use_cache=cache is not None,
    )
    return output.last_hidden_state


def visible_tokens(tokens: Tensor, start: int = 0) -> Tensor:
    """Say what each token from `start` on may attend to. (B, T) -> (B, T - start, T)"""
    index = torch.arange(tokens.shape[1], device=tokens.device)
    is_earlier = index < index[start:, None]
    is_itself = index == index[start:, None]
    is_real = (tokens != PAD)[:, None]
    return (is_earlier & is_real) | is_itself


class OutputLayer:
    """A language model's last layer: states (..., D) -> next-token log-probabilities (..., V)."""

    def __init__(self, lm: PreTrainedModel, temperature: float) -> None:
        layer = lm.get_output_embeddings()
        self.temperature = temperature
        self.weight = layer.weight.float()
        self.bias = None if layer.bias is None else layer.bias.float() / temperature
        if runs.is_bf16():
            # GPT-2's logits lie near -100, where bfloat16's numbers are 0.5 apart. Without the mean
            # row they lie near 0, and the softmax is the same.
            centred = self.weight - self.weight.detach().mean(0)
            bias = torch.zeros_like(centred[:, 0]) if self.bias is None else self.bias
            # Tokens that never come round V up, to suit a GPU's fast kernels.
            spare = -len(centred) % 64
            self.weight = F.pad(centred.bfloat16(), (0, 0, 0, spare))
            self.bias = F.pad(bias.bfloat16(), (0, spare), value=-1e4)

    def __call__(self, hidden: Tensor) -> Tensor:
        # Detail 6: the temperature is part of the policy. It applies in sampling and in every
        # log-probability, so ratios and KL describe what was sampled. See OpenAI's policy.py:121.
        hidden = hidden.float() / self.temperature  # This divides the logits, at less cost.
        logits = F.linear(hidden.to(self.weight.dtype), self.weight, self.bias)
        return logits.log_softmax(-1, dtype=torch.float32)


def linear(layer: nn.Linear, hidden: Tensor) -> Tensor:
    """Apply a reward's head in float32, whatever the transformer's precision."""
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(hidden.float(), layer.weight.float(), bias)


def load_model(kind: Any, name: str, accelerator: Accelerator, dtype: str = "float32") -> Any:
    model = models.load_pretrained(kind, name, dtype).to(accelerator.device)
    for module in list(model.modules()):
        if isinstance(getattr(module, "act", None), NewGELUActivation):
            module.act = nn.GELU(approximate="tanh")  # This is GPT-2's own function, only faster.
    # This adds the launcher's --mixed_precision, and nothing else.
    accelerator.prepare_model(model.base_model, evaluation_mode=True)
    # Detail 4: dropout stays off in training, as PPO would take its noise for a change of policy.
    # See OpenAI's policy.py:48 and rewards.py:43.
    return model.eval()


def load_twice(
    args: Args,
    accelerator: Accelerator,
    frozen_dtype: str = "float32",
) -> tuple[Any, Any]:
    """Give the base model to train, and a frozen one. Under --lora-rank they share weights."""
    lm = load_model(AutoModelForCausalLM, args.base_model, accelerator)
    if args.lora_rank:
        frozen = models.add_adapters(lm, args.lora_rank, seed_for(args.seed, "adapters"))
    else:
        frozen = load_model(AutoModelForCausalLM, args.base_model, accelerator, frozen_dtype)
    return lm, frozen


def trainable_parameters(
    model: nn.Module,
    transformer: nn.Module,
    num_frozen_layers: int,
) -> list[nn.Parameter]:
    """Freeze that many of the lowest layers, with the embeddings, and give all that is left."""
    if num_frozen_layers:
        modules = list(transformer.modules())
        layers = next(module for module in modules if isinstance(module, nn.ModuleList))
        embeddings = [module for module in modules if isinstance(module, nn.Embedding)]
        for module in [*embeddings, *layers[:num_frozen_layers]]:
            module.requires_grad_(False)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


# ---- This stage's models, and its options that are off by default ----


def load_models(inputs: PolicyInputs[Args], accelerator: Accelerator) -> tuple[Policy, Any, Any]:
    """Give the policy pi, the frozen base model rho, and what gives the scores r."""
    args = inputs.args
    if args.initial_policy:
        lm = load_model(AutoModelForCausalLM, args.initial_policy, accelerator)
        ref_lm = load_model(AutoModelForCausalLM, args.base_model, accelerator, args.frozen_dtype)
        if args.lora_rank:
            models.add_adapters(lm, args.lora_rank, seed_for(args.seed, "adapters"))
    else:
        lm, ref_lm = load_twice(args, accelerator, args.frozen_dtype)
    loaded = [lm, ref_lm]
    if inputs.reward_function:
        scorer: Any = partial(function_scores, inputs.reward_function, accelerator)
    else:
        scorer = Scorer(
            inputs.reward_model,
            inputs.tokenizer,
            args.ppo.micro_batch_size,
            accelerator,
            dtype=f"int{args.reward_bits}" if args.reward_bits else args.frozen_dtype,
            good_class=args.rewards.good_class,
        )
        loaded.append(scorer.model)
    if args.compile:
        for model in loaded:
            model.base_model.compile(dynamic=True)
    return Policy(lm, inputs.texts.format.end_tokens), ref_lm, scorer


def classifier_scores(
    classifier: Any,
    tokenizer: data.Tokenizer,
    texts: Sequence[Any],
    good: int,
) -> Tensor:
    """Score by any Hugging Face classifier. Of two classes, take the `good` one's log-odds."""
    batches = data.classifier_batches(classifier, tokenizer, texts)
    logits = torch.cat([classifier(**batch).logits for batch in batches]).float()
    if logits.shape[1] == 2:
        return logits[:, good] - logits[:, 1 - good]
    return logits[:, 0] + getattr(classifier.config, "score_offset", 0)


def function_scores(
    function: models.RewardFunction,
    accelerator: Accelerator,
    queries: Tensor,
    responses: Tensor,
    prompts: data.Prompts,
) -> Tensor:
    """Score by --rewards.function. Each process gives it its own episodes, as text. (B,)"""
    mine = slice(accelerator.process_index, None, accelerator.num_processes)
    query_texts, response_texts = prompts.as_text(queries, responses)
    own_scores = models.call_reward_function(
        function,
        query_texts[mine],
        response_texts[mine],
        {name: values[mine] for name, values in prompts.fields.items()},
    )
    scores = torch.zeros(len(queries), device=queries.device)
    scores[mine] = scores.new_tensor(own_scores)
    return accelerator.reduce(scores, "sum")


def backward_ptx_loss(
    lm: PreTrainedModel,
    texts: data.Texts,
    step: tuple[int, int],
    args: Args,
    accelerator: Accelerator,
) -> Tensor:
    """Add InstructGPT's pretraining loss, on as many ordinary texts as a minibatch has episodes."""
    count = args.ppo.batch_size // args.ppo.nminibatches
    length = args.task.query_length + args.task.response_length
    generator = np.random.default_rng(seed_for(args.seed, "ptx", *step))
    chosen = generator.integers(len(texts), size=count).tolist()
    rows = [text[:length] or [PAD] for text in texts.tokens(chosen)]
    tokens = pad_left(rows, lm.device)
    num_predicted = (tokens[:, :-1] != PAD).sum().clamp(min=1)
    total = torch.zeros((), device=lm.device)
    for _, part in micro_batches(tokens, args.ppo.micro_batch_size, accelerator):
        hidden = hidden_states(lm.base_model, part, visible_tokens(part))[:, :-1]
        distributions = next_token_logprobs(lm, hidden, temperature=1.0)
        next_tokens = part[:, 1:, None].clamp(min=0)
        logprobs = distributions.gather(2, next_tokens).squeeze(2)
        is_real = part[:, :-1] != PAD
        loss = -(logprobs * is_real).sum() / num_predicted
        (args.ppo.ptx_coef * loss).backward()
        total += loss.detach()
    return accelerator.reduce(total, "sum")


# ---- Watching the run: none of this changes the training ----


class Monitor:
    """Logs, warnings, evaluation, snapshots, and the preview at the end."""

    def __init__(self, inputs: PolicyInputs[Args], accelerator: Accelerator) -> None:
        self.args = inputs.args
        self.inputs = inputs
        self.accelerator = accelerator
        self.held_out = self.open(inputs.eval_texts)
        self.previews = self.open(inputs.preview_texts)
        self.first_stats: dict[str, Tensor] = {}  # These go into the first update's line.
        self.idle_updates = 0

    def open(self, texts: data.Texts | None) -> QueryStream | None:
        return QueryStream(texts, self.args.task, self.accelerator.device) if texts else None

    def start(self, run: runs.Run, policy: Policy, ref_lm: PreTrainedModel, scorer: Any) -> None:
        self.run = run
        self.policy = policy
        self.ref_lm = ref_lm
        self.scorer = scorer
        if run.first_step == 0:
            self.first_stats = self.evaluate("eval/initial_")

    def report(
        self,
        update: int,
        stats: dict[str, Any],
        prompts: data.Prompts,
        queries: Tensor,
        rollout: Rollout,
        scores: Tensor,
        rewards: Tensor,
    ) -> None:
        args = self.args
        run = self.run
        if update == run.first_step:
            context = rollout.contexts[0]
            runs.show_row("A query", self.inputs.tokenizer, context[context != PAD].tolist())
        self.idle_updates = self.idle_updates + 1 if scores.min() == scores.max() else 0
        penalty = args.task.penalty_reward_value
        checks.warn_if_idle(self.idle_updates, run.total_steps, scores[0], penalty)
        stats |= getattr(self.scorer, "stats", {})
        if update == 0:
            stats |= self.first_stats
        is_snapshot = args.snapshot_interval and (update + 1) % args.snapshot_interval == 0
        if is_snapshot or update + 1 == run.total_steps:
            stats |= self.evaluate("eval/")
        run.log(update, stats)
        if is_snapshot:
            runs.save_snapshot(run, self.policy.lm, self.inputs.tokenizer, args.task.temperature)
        numbers = {"score": scores, "kl": rollout.kl, "total": rewards.sum(1)}
        runs.log_episodes(run, update, prompts, queries, rollout, **numbers)

    def evaluate(self, prefix: str) -> dict[str, Tensor]:
        """Measure the policy on --eval-dataset, if there is one."""
        stream = self.held_out
        if stream is None:
            return {}
        task = self.args.task
        count = max(self.args.ppo.batch_size, min(len(stream.texts), 512))
        queries, prompts, rollout = held_out_episodes(
            self.policy, self.ref_lm, stream, count, self.args, self.accelerator
        )
        scores = score_responses(self.scorer, queries, rollout.responses, task, prompts)
        if self.policy.end_tokens:
            ended = has_ended(rollout.responses, self.policy.end_tokens)
        else:
            _, ended = truncate_responses(rollout.responses, task)
        return {
            f"{prefix}score": scores.mean(),
            f"{prefix}kl": rollout.kl.mean(),
            f"{prefix}ended": ended.float().mean(),
        }

    def finish(self) -> None:
        say(self.inputs.texts.summary())
        if self.previews:
            before = self.ref_lm
            if name := self.args.initial_policy:
                before = load_model(AutoModelForCausalLM, name, self.accelerator)
            preview(before, self.policy.lm, self.previews, self.args)


def held_out_episodes(
    policy: Policy,
    ref_lm: PreTrainedModel,
    stream: QueryStream,
    count: int,
    args: Args,
    accelerator: Accelerator,
) -> tuple[Tensor, data.Prompts, Rollout]:
    """Answer the stream's first queries, with the same random numbers each time."""
    stream.position = 0
    queries, contexts, prompts = stream.next_batch(count)
    noise = gumbel_noise(policy.lm, count, args.task.response_length, args.seed, "held out")
    rollout = collect_rollout(policy, ref_lm, contexts, noise, args, accelerator)
    return queries, prompts, rollout


@torch.no_grad()
def preview(
    before: PreTrainedModel,
    after: PreTrainedModel,
    stream: QueryStream,
    args: Args,
) -> None:
    """Continue a few queries with both models, from the same random numbers."""
    task = args.task
    queries, contexts, prompts = stream.next_batch(min(8, len(stream.texts)))
    noise = gumbel_noise(after, len(queries), task.response_length, args.seed, "preview")
    end_tokens = stream.texts.format.end_tokens
    old, _, _ = sample_responses(before, contexts, noise, task.temperature, end_tokens)
    new, _, _ = sample_responses(after, contexts, noise, task.temperature, end_tokens)
    runs.show_responses("Before and after training", prompts, queries, before=old, after=new)


if __name__ == "__main__":
    runs.main(train, preset_args)
