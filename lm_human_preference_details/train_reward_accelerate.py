"""Stage 1 of Ziegler et al. 2019 (arXiv:1909.08593): fit a reward model to people's choices.

    accelerate launch --num_processes 8 lm_human_preference_details/train_reward_accelerate.py
    python lm_human_preference_details/train_reward_accelerate.py --preset demo

This is train_reward.py for long runs, so read that first. Here too, `train` follows the options,
and its steps follow `train`. A "Detail" is a choice that the paper leaves out, and cites a line of
github.com/openai/lm-human-preferences.

We depart from OpenAI's code in these ways, none of which changes the method:
- Padding is on the left. The original pads on the right, and gets the same numbers.
- The samples of a label share one pass over their query.
- Neither random draws nor statistics depend on the number of processes. For the original's means
  over processes of `corr` and `label_var`, set --num-shards.
- Labels may be text, and their type follows from their fields. Those that do not train can test.
- OpenAI's book passages are lost, so the style presets read BookCorpus, as the reference curves
  did. The summary presets read the hub's posts and articles, which differ from OpenAI's.

Shapes: B labels or episodes, N samples in a label, Q query tokens, C context tokens (a query with
its prefix and suffix), R response tokens, T any tokens, D the width, V vocabulary.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel
from transformers.activations import NewGELUActivation

from lm_human_preference_details.lib import checks, data, models, runs
from lm_human_preference_details.lib.data.layouts import RawLabel
from lm_human_preference_details.lib.inputs import load_reward_inputs
from lm_human_preference_details.lib.messages import say
from lm_human_preference_details.lib.options import (
    Count,
    Free,
    NonNegative,
    Positive,
    Share,
    Whole,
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
class Labels:
    """Which labels are trained on, and which are held out."""

    num_train: Count | None = None
    """exactly this many; None: as many whole batches as the next two options allow"""
    max_train: Count | None = 4992  # at most this many
    held_out_share: Share = 0.0  # leave at least this share of the file out
    max_test: Count | None = 2000  # evaluate on at most this many of the held-out labels
    hold_out: Literal["last", "by-prompt"] = "last"
    """the file's last labels, or whole prompts in a fixed way that ignores the file's order"""


@dataclass
class RewardArgs:
    label_dataset: str | None = "sentiment/offline_5k.json"
    """one of OpenAI's label files, a local file, a URL or a hub data set"""
    labels: Labels = field(default_factory=Labels)
    batch_size: Count = 32  # labels in a step, over all processes
    micro_batch_size: Free[Count | None] = None
    """labels that a process holds in memory at once; None: what suits the device"""
    sampling_micro_batch_size: Free[Count | None] = None
    """responses that a process samples at once; None: four micro-batches, as no gradient is kept"""
    num_shards: Count = 1
    """log statistics as the mean over this many slices of a batch; training is not affected"""
    lr: NonNegative = 5e-5  # the learning rate of the first step
    normalize_before: bool = True  # set gain and bias before training
    normalize_after: bool = True
    """set gain and bias after training, so that the base model's responses score 0 +- 1"""
    normalize_samples: Whole = 256  # responses to sample for that; 0: never normalise
    rollout_batch_size: Count = 512  # they are sampled in whole batches of this size
    save_interval: Free[Count | None] = 100  # steps between checkpoints
    use_tensorflow_adam: bool = True  # Adam as in TensorFlow; otherwise as in PyTorch
    num_frozen_layers: Whole = 0
    """leave this many of the lowest layers, and the embeddings below them, as they are"""
    lora_rank: Count | None = None
    """train only low-rank adapters of this rank; they want about ten times the learning rate"""

    @property
    def normalizes(self) -> bool:
        return self.normalize_samples > 0 and (self.normalize_before or self.normalize_after)


@dataclass
class Args(RewardArgs, CommonArgs):
    """Train a reward model on preference labels."""


def preset_args(preset: Any = "sentiment") -> Args:
    args = Args(preset=preset, task=preset_task(preset))
    if preset == "descriptiveness":
        args.label_dataset = "descriptiveness/offline_5k.json"
    if preset in ("tldr", "cnndm"):
        args.label_dataset = f"{preset}/online_45k.json"
        args.labels = Labels(max_train=46000)
        args.batch_size = 16
        args.lr = 2.5e-5
        args.rollout_batch_size = 128
    if preset == "custom":
        args.label_dataset = None
        args.labels = Labels(max_train=None, held_out_share=0.1, hold_out="by-prompt")
        args.batch_size = 8
        args.rollout_batch_size = 32
    if preset == "demo":
        args.base_model = "distilbert/distilgpt2"
        args.label_dataset = "demo/labels.jsonl"
        args.labels = Labels(max_train=1024, held_out_share=0.15)
        args.batch_size = 16
        args.lr = 1e-4
        args.normalize_samples = 128
        args.rollout_batch_size = 128
    if preset == "mini":
        args.base_model = "mini/model"
        args.label_dataset = "mini/labels.jsonl"
        args.labels = Labels(max_train=2048)
        args.lr = 3e-3
    return args


# ---- The algorithm ----


def train(args: Args) -> Path:
    """Train the reward model, or continue training it, and return its folder."""
    accelerator = runs.connect(tf32=args.tf32)
    torch.manual_seed(args.seed)  # We draw nothing from this generator, but an edit of yours may.
    inputs = load_reward_inputs(args, preset_args, split_labels, accelerator)
    args = inputs.args  # Every option that was left open now has its value.
    stream = QueryStream(inputs.texts, args.task, accelerator.device) if inputs.texts else None
    with runs.Run("reward", args, accelerator, inputs) as run:
        if run.finished:
            return run.model_dir
        model, lm = load_models(args, accelerator)  # The second one only samples.
        parameters = trainable_parameters(model, model.transformer, args.num_frozen_layers)
        optimizer = torch.optim.Adam(parameters, fused=True)
        state = run.start(model, optimizer)  # A run that continues has one.
        if stream and state:
            stream.position = state["query_position"]
        labels = inputs.train

        # 1. Put the untrained model's rewards on a known scale.
        if stream and args.normalize_before and not state:
            episodes = sample_episodes(lm, stream, "before", args, accelerator)
            normalize(model, episodes, args, accelerator, *label_scale(labels))

        # 2. Fit the labels.
        # Detail 15: there is one epoch, so every loss is measured on labels that are new to the
        # model. See OpenAI's train_reward.py:238.
        batches = shuffled(len(labels), args.seed, "labels").reshape(-1, args.batch_size)
        for step in run.steps(len(batches)):
            # Detail 16: the learning rate falls in a line toward zero, with no warm-up.
            # See OpenAI's train_reward.py:249.
            lr = args.lr * (1 - step / len(batches))
            batch = [labels[index] for index in batches[step]]
            stats = backward_loss(model, batch, args, accelerator)
            adam_step(optimizer, lr, args.use_tensorflow_adam, accelerator)

            # After the last step, test the model on the labels that it has not trained on.
            if step == len(batches) - 1 and inputs.test:
                stats |= evaluate(model, inputs.test, args, accelerator, run)
            run.log(step, {**stats, "lr": lr, "gain": model.gain, "bias": model.bias})
            run.end_step(step, {"query_position": stream.position if stream else 0})

        # 3. Hand PPO a reward on which the base model's responses have mean 0 and deviation 1.
        if stream and args.normalize_after:
            episodes = sample_episodes(lm, stream, "after", args, accelerator)
            normalize(model, episodes, args, accelerator)
        weight = model.gain * model.head.weight  # The gain and the bias fold into the head.
        offset = model.gain * model.head.bias + model.bias
        runs.save_reward_model(run, model.transformer, inputs.tokenizer, weight, offset.item())
        return run.model_dir


# ---- The reward model ----


class RewardModel(nn.Module):
    """r(x, y) = gain * head(the transformer's last state) + bias"""

    def __init__(self, lm: PreTrainedModel, seed: int) -> None:
        super().__init__()
        self.transformer: Any = lm.base_model
        D = lm.get_output_embeddings().in_features
        self.head = nn.Linear(D, 1, device="cpu")
        # Detail 9: these small weights keep the head's first outputs on the scale of its inputs.
        # See OpenAI's model.py:248.
        generator = torch.Generator().manual_seed(seed)
        nn.init.normal_(self.head.weight, std=1 / math.sqrt(D + 1), generator=generator)
        nn.init.zeros_(self.head.bias)
        # Detail 10: `normalize` sets the gain and the bias, and Adam then trains the gain too. Only
        # ratings give the bias a gradient, as it cancels in a choice. See OpenAI's rewards.py:50.
        self.gain = nn.Parameter(torch.ones((), device="cpu"))
        self.bias = nn.Parameter(torch.zeros((), device="cpu"))
        self.to(lm.device)

    def forward(self, tokens: Tensor, segments: Tensor, N: int) -> Tensor:
        """Give the rewards (B, N) of rows (B, T) that each hold a query and then its N samples.

        The query is segment 0, and the samples are segments 1 to N. A sample sees only the query
        and itself, so one pass gives what N separate passes would.
        """
        in_query = (segments == 0)[:, None]  # (B, 1, T)
        in_same_segment = segments[:, :, None] == segments[:, None]  # (B, T, T)
        visible = visible_tokens(tokens) & (in_query | in_same_segment)
        hidden = hidden_states(self.transformer, tokens, visible)  # (B, T, D)
        outputs = linear(self.head, hidden).squeeze(-1)  # (B, T)
        # Detail 11: the reward is read at a sample's last token, the only one that has seen all
        # the others. See OpenAI's rewards.py:47.
        samples = torch.arange(1, N + 1, device=tokens.device)
        in_sample = segments[:, None] == samples[:, None]  # (B, N, T)
        index = torch.arange(tokens.shape[1], device=tokens.device)
        last = ((in_query | in_sample) * index).amax(-1)  # (B, N); if empty, the query's
        return self.gain * outputs.gather(1, last) + self.bias


# ---- 1 and 3. Normalise: put the rewards on a known scale ----


@torch.no_grad()
def sample_episodes(
    lm: PreTrainedModel,
    stream: "QueryStream",
    when: str,
    args: Args,
    accelerator: Accelerator,
) -> list[Tensor]:
    """Give batches (B, Q + R) of episodes: queries, each with the base model's response."""
    task = args.task
    form = stream.texts.format
    B = args.rollout_batch_size
    episodes = []
    # Detail 12: the number of responses rounds up to whole batches. PPO's truncation and penalty
    # do not apply to them. See OpenAI's train_reward.py:191.
    num_batches = math.ceil(args.normalize_samples / B)
    for batch in range(num_batches):
        queries, contexts, prompts = stream.next_batch(B)
        noise = gumbel_noise(lm, B, task.response_length, args.seed, when, batch)
        responses = queries.new_zeros(B, task.response_length)
        for rows, part in micro_batches(contexts, args.sampling_micro_batch_size, accelerator):
            responses[rows], _, _ = sample_responses(
                lm, part, noise[rows], task.temperature, form.end_tokens
            )
        responses = accelerator.reduce(responses, "sum")
        episodes.append(pad_left(prompts.rows(queries, responses, form), lm.device))
    return episodes


@torch.no_grad()
def normalize(
    model: RewardModel,
    episodes: list[Tensor],
    args: Args,
    accelerator: Accelerator,
    target_mean: float = 0.0,
    target_std: float = 1.0,
) -> None:
    """Set the gain and the bias so that the episodes' rewards have that mean and deviation."""
    # Detail 13: labels say only which sample is best. Stage 2 weighs the reward against fixed
    # penalties, so it needs a known scale. We start again from gain 1 and bias 0, and the variance
    # divides by n, not by n - 1. See OpenAI's train_reward.py:211.
    model.gain.fill_(1.0)
    model.bias.fill_(0.0)
    size = args.sampling_micro_batch_size
    rewards = []
    for tokens in episodes:
        segments = tokens.clamp(max=0)  # Every real token is in segment 0, and PAD stays -1.
        rewards.append(label_rewards(model, tokens, segments, 1, size, accelerator))
    std, mean = torch.std_mean(torch.cat(rewards), correction=0)
    checks.check_spread(std)
    model.gain.copy_(target_std / std)
    model.bias.copy_(target_mean - model.gain * mean)


def label_scale(labels: Sequence[data.Label]) -> tuple[float, float]:
    """Give the mean and the deviation that rewards should have when training starts."""
    # Detail 14: where labels are numbers, start on the scale of the ratings, or of half the
    # differences. The squared error then begins near its size. See OpenAI's label_types.py:67.
    if labels[0].type == "best_of_n":
        return 0.0, 1.0
    targets = np.array([label.target for label in labels])
    if labels[0].type == "scalar_compare":
        targets = targets / 2
    return float(targets.mean()), float(targets.std())


# ---- 2. Fit the labels ----


def split_labels(labels: list[RawLabel], args: Args) -> tuple[list[RawLabel], list[RawLabel]]:
    """Give the labels that train, in whole batches, and those that test."""
    options = args.labels
    usable = len(labels) - int(len(labels) * options.held_out_share)
    if options.hold_out == "by-prompt":
        # This order depends on the labels' content alone, and keeps a prompt's labels together.
        labels = sorted(labels, key=lambda label: (seed_for(label.prompt_key), label.answer_key))
        usable = start_of_prompt(labels, usable, least=max(usable // 2, args.batch_size))
    usable = min(usable, options.max_train or usable)
    num_train = options.num_train or usable // args.batch_size * args.batch_size
    checks.check_split(num_train, usable, len(labels), args)
    train = labels[:num_train]
    test = labels[num_train:]
    if options.hold_out == "by-prompt":  # The last batch may end among a prompt's labels.
        test = [label for label in test if label.prompt_key != train[-1].prompt_key]
    test = test[: options.max_test]
    source = data.name_of(args.label_dataset)
    say(f"Labels: {len(labels):,} from {source}; {len(train):,} train, and {len(test):,} test")
    return train, test


def start_of_prompt(labels: list[RawLabel], cut: int, least: int) -> int:
    """Move a cut back to where its prompt's labels start, if that leaves `least` before it."""
    prompts = [label.prompt_key for label in labels]
    start = prompts.index(prompts[cut]) if cut < len(labels) else cut
    return start if start >= least else cut


def backward_loss(
    model: RewardModel,
    labels: Sequence[data.Label],
    args: Args,
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    """Add up this process's part of the gradient of the mean loss. Give the batch's statistics."""
    label_type = labels[0].type
    N = len(labels[0].samples)
    tokens, segments, targets = label_batch(labels, accelerator.device)
    all_rewards = torch.zeros(len(labels), N, device=accelerator.device)
    for rows, part in micro_batches(tokens, args.micro_batch_size, accelerator):
        width = part.shape[1]
        rewards = model(part, segments[rows, -width:], N)
        loss = preference_loss(label_type, rewards, targets[rows]).sum() / len(labels)
        loss.backward()
        all_rewards[rows] = rewards.detach()
    all_rewards = accelerator.reduce(all_rewards, "sum")
    return statistics(label_type, all_rewards, targets, args.num_shards)


def preference_loss(label_type: str, rewards: Tensor, targets: Tensor) -> Tensor:
    """Give the loss of each label, from the rewards of its samples. (B, N) -> (B,)"""
    if label_type == "best_of_n":  # The paper's equation 1: the best sample should win a softmax.
        return -(targets * rewards.log_softmax(1)).sum(1)
    if label_type == "scalar_rating":
        return (targets - rewards[:, 0]) ** 2
    difference = rewards[:, 1] - rewards[:, 0]  # The type is scalar_compare.
    return (targets - difference) ** 2


def label_batch(
    labels: Sequence[data.Label],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """Give each query with all its samples (B, T), each token's segment (B, T), and the targets."""
    tokens = []
    segments = []
    for label in labels:
        parts = [label.query, *label.samples]
        tokens.append(list(chain(*parts)))
        segments.append([segment for segment, part in enumerate(parts) for _ in part])
    targets = [target_of(label) for label in labels]
    return (
        pad_left(tokens, device),
        pad_left(segments, device),
        torch.tensor(targets, dtype=torch.float32, device=device),
    )


def target_of(label: data.Label) -> Any:
    """Give the label's number, or each sample's share of the win: 1, or equal parts in a tie."""
    if label.type != "best_of_n":
        return label.target
    winners = label.target if isinstance(label.target, tuple) else (label.target,)
    return [(n in winners) / len(winners) for n in range(len(label.samples))]


def statistics(
    label_type: str,
    rewards: Tensor,
    targets: Tensor,
    num_shards: int,
) -> dict[str, Tensor]:
    """Give the step's numbers. The names without a slash are the original's."""
    loss = preference_loss(label_type, rewards, targets).mean()
    stats = {
        "loss": loss,
        "error": loss,  # The original logs the loss under this name too.
        "train/loss": loss,
        "train/accuracy": accuracy(label_type, rewards, targets),
    }
    if label_type == "scalar_rating":
        x = rewards.view(-1, num_shards)  # Each shard is a column.
        y = targets.view(-1, num_shards)
        x = x - x.mean(0)
        y = y - y.mean(0)
        correlation = (x * y).sum(0) / (x.norm(dim=0) * y.norm(dim=0))
        stats["label_mean"] = targets.mean()
        stats["label_var"] = (y**2).mean()
        stats["corr"] = correlation.mean()
    return stats


def accuracy(label_type: str, rewards: Tensor, targets: Tensor) -> Tensor:
    """Say how often the rewards order samples as the labels do. Equal rewards share the credit."""
    if label_type == "best_of_n":
        is_top = (rewards == rewards.amax(1, keepdim=True)).float()  # (B, N)
        credit = (is_top * targets).sum(1) / is_top.sum(1)
        return credit.mean()
    if label_type == "scalar_rating":  # Compare every two labels of the batch.
        predicted = rewards - rewards.T
        wanted = targets[:, None] - targets
    else:
        predicted = rewards[:, 1] - rewards[:, 0]
        wanted = targets
    agreement = (predicted * wanted).sign()[wanted != 0]  # Each is 1, 0 or -1.
    return (agreement.mean() + 1) / 2


def evaluate(
    model: RewardModel,
    labels: Sequence[data.Label],
    args: Args,
    accelerator: Accelerator,
    run: runs.Run,
) -> dict[str, Tensor]:
    """Give the loss and the accuracy on held-out labels, and draw the calibration."""
    label_type = labels[0].type
    N = len(labels[0].samples)
    tokens, segments, targets = label_batch(labels, accelerator.device)
    rewards = label_rewards(model, tokens, segments, N, args.micro_batch_size, accelerator)
    run.on_main(lambda: runs.report_agreement(labels, rewards, run.dir / "calibration.png"))
    return {
        "test/loss": preference_loss(label_type, rewards, targets).mean(),
        "test/accuracy": accuracy(label_type, rewards, targets),
    }


@torch.no_grad()
def label_rewards(
    model: RewardModel,
    tokens: Tensor,
    segments: Tensor,
    N: int,
    size: int | None,
    accelerator: Accelerator,
) -> Tensor:
    """Give every process the reward of each sample of a whole batch. (B, T) -> (B, N)"""
    rewards = torch.zeros(len(tokens), N, device=tokens.device)
    for rows, part in micro_batches(tokens, size, accelerator):
        width = part.shape[1]
        rewards[rows] = model(part, segments[rows, -width:], N)
    return accelerator.reduce(rewards, "sum")


# ---- Adam, as TensorFlow has it (the same text in both trainers) ----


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


# ---- This stage's models ----


def load_models(args: Args, accelerator: Accelerator) -> tuple[RewardModel, PreTrainedModel]:
    """Give a new reward model, and the frozen base model."""
    trained, lm = load_twice(args, accelerator)
    model = RewardModel(trained, seed_for(args.seed, "head"))
    if args.compile:
        model.transformer.compile(dynamic=True)
        lm.base_model.compile(dynamic=True)
    return model, lm


if __name__ == "__main__":
    runs.main(train, preset_args)
