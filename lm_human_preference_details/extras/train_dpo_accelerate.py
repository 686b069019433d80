"""Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290): no reward model, and no sampling.

    python lm_human_preference_details/extras/train_dpo_accelerate.py --preset demo
    python lm_human_preference_details/extras/train_dpo_accelerate.py --preset custom --label-dataset pairs.jsonl

The policy that maximises PPO's objective is pi = rho * exp(r / beta) / Z(x). Turned round, that says
r(x, y) = beta * log(pi(y | x) / rho(y | x)), plus a term of x alone, which no comparison can see. So DPO is stage 1
with that expression as its reward model. For pairs, stage 1's softmax is the DPO paper's sigmoid.

Labels are read, split and tokenised by the reward trainer. Shapes: B labels, N samples in a label, R response tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedModel

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details import train_reward_accelerate as reward
from lm_human_preference_details.lib import checks, data, earlier, runs
from lm_human_preference_details.lib.inputs import RewardInputs, load_reward_inputs
from lm_human_preference_details.lib.options import Count, Free, NonNegative, Positive


@dataclass
class Args(reward.CommonArgs):
    """Fine-tune a language model on preference labels, by DPO."""

    label_dataset: str | None = "sentiment/offline_5k.json"
    """one of OpenAI's label files, a local file, a URL or a hub data set"""
    labels: reward.Labels = field(default_factory=reward.Labels)
    beta: Positive = 0.1
    """the weight of the KL penalty: the lower, the further the policy may stray"""
    batch_size: Count = 32
    """labels in a step, over all processes"""
    micro_batch_size: Free[Count | None] = None
    """labels that a process holds in memory at once; None: what suits the device"""
    epochs: Count = 1
    """passes over the labels"""
    lr: NonNegative = 1e-5
    """the learning rate of the first step; it falls in a line"""
    lora_rank: Count | None = None
    """train only low-rank adapters of this rank; they want about ten times the learning rate"""
    save_interval: Free[Count | None] = 100
    """steps between checkpoints"""


def shared_options(source: Any) -> dict[str, Any]:
    """Those that mean the same here as in the reward trainer."""
    return {each.name: getattr(source, each.name) for each in fields(Args) if each.name not in ("beta", "epochs", "lr")}


def preset_args(preset: Any = "sentiment") -> Args:
    return Args(**shared_options(reward.preset_args(preset)), lr=ppo.preset_args(preset).ppo.lr)


def load_inputs(args: Args, accelerator: Accelerator) -> tuple[Args, RewardInputs[reward.Args]]:
    """The reward trainer's labels, as the policy would read and write them."""
    checks.check_ranges(args)
    stage_1 = replace(reward.Args(**shared_options(args)), normalize_samples=0)
    inputs = load_reward_inputs(stage_1, reward.preset_args, reward.split_labels, accelerator, stage="dpo")
    if inputs.train[0].type == "scalar_rating":
        raise checks.UserError("DPO compares responses to one query, and these labels are ratings of single ones.")
    task, form = args.task, inputs.notes["text_format"]
    prefix, suffix = data.encode(inputs.tokenizer, [task.query_prefix, task.query_suffix])
    if form["special_tokens"] and prefix + suffix:
        raise checks.UserError("under this text format, write --task.query-prefix and -suffix into the prompts.")
    end = [inputs.tokenizer.eos_token_id] if task.stop_at_eos and not form["chat"] else []  # a template has its own
    stored = runs.stored_options(args.run_dir, "dpo")
    counts_replies_only = not stored or earlier.completed(stored)["counts_replies_only"]
    inputs.notes["counts_replies_only"] = counts_replies_only
    for label in [*inputs.train, *inputs.test]:
        label.query = [*prefix, *label.query, *suffix]
        label.others = label.others if counts_replies_only else ()
        label.samples = [[*y, *end] if has_ended(label, n, task) else list(y) for n, y in enumerate(label.samples)]
    size = args.micro_batch_size or max(1, (inputs.args.micro_batch_size or 1) // (2 * len(inputs.train[0].samples)))
    return replace(args, task=inputs.args.task, labels=inputs.args.labels, micro_batch_size=size), inputs


def has_ended(label: data.Label, n: int, task: reward.Task) -> bool:
    """Whether sample n is whole, and the assistant has its last word."""
    length = len(label.samples[n])
    return length < task.response_length and not (label.others and length - 1 in label.others[n])


def response_logprobs(lm: PreTrainedModel, labels: Sequence[data.Label]) -> Tensor:
    """log pi(y | x) of every sample. (B, N)"""
    contexts = ppo.pad_left([label.query or [ppo.PAD] for label in labels for _ in label.samples], lm.device)
    backwards = [y[::-1] or [ppo.PAD] for label in labels for y in label.samples]
    responses = ppo.pad_left(backwards, lm.device).flip(1)  # padded on the right, (B * N, R)
    logprobs, _ = ppo.logprobs_and_entropies(lm, ppo.response_states(lm, contexts, responses), responses, 1.0)
    counted = (responses != ppo.PAD) & assistant_s_tokens(labels, responses.shape[1]).to(lm.device)
    return (logprobs * counted).sum(1).view(len(labels), -1)


def assistant_s_tokens(labels: Sequence[data.Label], R: int) -> Tensor:
    """Where two dialogues part early, a sample holds the user's later turns too. No policy chose those. (B * N, R)"""
    mask = torch.ones(len(labels), len(labels[0].samples), R, dtype=torch.bool, device="cpu")
    for b, label in enumerate(labels):
        for n, places in enumerate(label.others):
            mask[b, n, [place for place in places if place < R]] = False
    return mask.flatten(0, 1)


def dpo_loss(
    lm: PreTrainedModel, ref_lm: PreTrainedModel, labels: Sequence[data.Label], args: Args, accelerator: Accelerator
) -> tuple[Tensor, Tensor]:
    """The mean loss of the labels, and the accuracy. With gradients on, it also accumulates them."""
    tokens, _, targets = reward.label_batch(labels, lm.device)
    all_rewards, label_type = torch.zeros(len(labels), len(labels[0].samples), device=lm.device), labels[0].type
    for rows, _ in ppo.micro_batches(tokens, args.micro_batch_size, accelerator):
        part = [labels[row] for row in rows.tolist()]
        with torch.no_grad():
            ref_logprobs = response_logprobs(ref_lm, part)
        rewards = args.beta * (response_logprobs(lm, part) - ref_logprobs)  # (B, N): all that is new in DPO
        if torch.is_grad_enabled():
            (reward.preference_loss(label_type, rewards, targets[rows]).sum() / len(labels)).backward()
        all_rewards[rows] = rewards.detach()
    rewards = accelerator.reduce(all_rewards, "sum")
    return reward.preference_loss(label_type, rewards, targets).mean(), reward.accuracy(label_type, rewards, targets)


def train(args: Args) -> Path:
    """Train the policy, or continue training it, and return its folder."""
    accelerator = runs.connect(tf32=args.tf32)
    args, inputs = load_inputs(args, accelerator)
    with runs.Run("dpo", args, accelerator, inputs) as run:
        if run.finished:
            return run.model_dir
        lm, ref_lm = reward.load_twice(args, accelerator)  # type: ignore[arg-type]
        for model in (lm, ref_lm) if args.compile else ():
            model.base_model.compile(dynamic=True)
        optimizer = torch.optim.Adam([each for each in lm.parameters() if each.requires_grad], fused=True)
        run.start(lm, optimizer)

        epochs = [ppo.shuffled(len(inputs.train), args.seed, "labels", epoch) for epoch in range(args.epochs)]
        batches = [batch for order in epochs for batch in order.reshape(-1, args.batch_size)]
        for step in run.steps(len(batches)):
            lr = args.lr * (1 - step / len(batches))
            loss, accuracy = dpo_loss(lm, ref_lm, [inputs.train[i] for i in batches[step]], args, accelerator)
            ppo.adam_step(optimizer, lr, True, accelerator)
            stats = {"train/loss": loss, "train/accuracy": accuracy, "lr": lr}
            if step == len(batches) - 1 and inputs.test:
                with torch.no_grad():
                    stats["test/loss"], stats["test/accuracy"] = dpo_loss(lm, ref_lm, inputs.test, args, accelerator)
            run.log(step, stats)
            run.end_step(step, {})
        runs.save_language_model(run, lm, inputs.tokenizer, args.task.temperature)
        return run.model_dir


if __name__ == "__main__":
    runs.main(train, preset_args)
