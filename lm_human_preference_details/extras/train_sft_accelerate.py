"""Supervised fine-tuning: the step before RLHF, which gives a base model the style of your task.

    python lm_human_preference_details/extras/train_sft_accelerate.py --dataset stories.txt --run-dir runs/mine

The data is plain text, or records with a prompt and a response, of which only the response is learned. Folder, resuming
and tracking are those of the trainers, under sft/; its model/ serves as their --base-model. Padding, sharding and Adam
are PPO's own, so a run is the same on any number of processes.

Shapes: B texts, T tokens in a row, V vocabulary.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras.lib.demonstrations import Demonstration, load_demonstrations
from lm_human_preference_details.lib import checks, data, earlier, models, runs
from lm_human_preference_details.lib.options import Count, Free, NonNegative, Share


@dataclass
class Args:
    """Fine-tune a language model on text, or on prompts and responses."""

    dataset: str = ""
    """needed: a file, a folder, a URL or a hub data set"""
    base_model: str = "openai-community/gpt2"
    """a causal language model: a hub id or a folder"""
    run_dir: Free[str | None] = None
    """where results go, or the run to continue; None: a new folder"""
    seed: int = 1
    """fixes the order of the texts"""
    max_length: Count = 256
    """tokens in a text, prompt included; the rest is cut"""
    batch_size: Count = 16
    """texts in a step, over all processes"""
    micro_batch_size: Free[Count | None] = None
    """texts that a process holds in memory at once; None: what suits the device"""
    epochs: Count = 1
    """passes over the texts"""
    lr: NonNegative = 5e-5
    """the learning rate of the first step; it falls in a line"""
    held_out_share: Share = 0.05
    """test on this share of the texts, from the end of the data, 2,000 at most"""
    save_interval: Free[Count | None] = 100
    """steps between checkpoints"""
    accept_edits: Free[bool] = False
    """continue a run although its code has been edited, and record that"""
    exp_name: Free[str | None] = None
    """the experiment's name in W&B; None: this script's"""
    track: Free[bool] = False
    """log to Weights & Biases"""
    wandb_project_name: Free[str | None] = None
    """the W&B project; None: $WANDB_PROJECT, or else lm-human-preference-details"""
    wandb_entity: Free[str | None] = None
    """the W&B team or user"""
    chat_template: Literal["auto", "on", "off"] = "auto"
    """prompts and responses are read in the base model's chat template; auto: if it has one"""
    special_tokens: bool = True
    """tokenise as the stock tokenizer does: special tokens in a text count, and so does a beginning-of-text token"""
    query_keep: Literal["start", "end"] = "end"
    """which end of a long prompt stays"""
    rename_fields: Free[tuple[str, ...]] = ()
    """OLD=NEW ...: read a file's field OLD as our NEW"""


@dataclass
class Inputs:
    tokenizer: data.Tokenizer
    fingerprints: dict[str, str]  # for config.json, like the notes: a continued run must find the same
    notes: dict[str, Any]


def prepare(args: Args, accelerator: Accelerator) -> tuple[Args, Inputs, list[Any], list[Any]]:
    """The resolved options, what the run folder records, and the texts to train and to test on."""
    runs.keep_commits(args.run_dir)
    args = runs.as_started(args, "sft")
    checks.check_ranges(args)
    if not args.dataset:
        raise checks.UserError("--dataset is needed: text, or records with a prompt and a response.")
    runs.check_login(args.track)
    config, tokenizer = models.load_base_model_parts(args.base_model)
    if args.max_length > (limit := checks.context_length(config) or math.inf):
        raise checks.UserError(f"--max-length is {args.max_length}, and the model's context holds {limit} tokens.")
    task = ppo.Task(chat_template=args.chat_template, special_tokens=args.special_tokens, query_keep=args.query_keep)
    task = replace(task, response_length=args.max_length)
    form = models.load_text_format(args.base_model, tokenizer, task, runs.stored_format(args.run_dir, "sft"))
    stored = runs.stored_options(args.run_dir, "sft")
    ends_texts = earlier.completed(stored)["ends_texts"] if stored else not form.is_original  # the paper's has no end
    texts = load_demonstrations(args.dataset, form, args.max_length, args.rename_fields, ends_texts)
    runs.show_row("A text", tokenizer, texts[0].tokens)
    split = len(texts) - min(2000, int(len(texts) * args.held_out_share))
    if not accelerator.num_processes <= args.batch_size <= split:
        raise checks.UserError(
            f"--batch-size is {args.batch_size}; it must be at least the number of processes, "
            f"{accelerator.num_processes}, and at most that of the texts to train on, {split}."
        )
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{list(text.tokens)} {text.learned}".encode())
    fingerprints = models.fingerprints({"base_model": args.base_model}) | {"dataset": digest.hexdigest()}
    longest = max(len(text.tokens) for text in texts)
    size = args.micro_batch_size or models.fit_micro_batch(config, longest, longest, accelerator.device)
    return (
        replace(args, micro_batch_size=size),
        Inputs(tokenizer, fingerprints, {"text_format": form.record(), "ends_texts": ends_texts}),
        texts[:split],
        texts[split:],
    )


def mean_loss(lm: Any, texts: Sequence[Demonstration], size: int | None, accelerator: Accelerator) -> Tensor:
    """Cross-entropy, averaged over the learned tokens of all texts. With gradients on, it also accumulates them."""
    tokens = ppo.pad_left([text.tokens for text in texts], lm.device)  # (B, T)
    learned = torch.tensor([text.learned for text in texts], device=lm.device)  # (B,)
    total = torch.zeros((), device=lm.device)
    for rows, part in ppo.micro_batches(tokens, size, accelerator):
        hidden = ppo.hidden_states(lm.base_model, part, ppo.visible_tokens(part))[:, :-1]  # t predicts t + 1
        distributions = ppo.next_token_logprobs(lm, hidden, temperature=1.0)  # (B, T - 1, V)
        logprobs = distributions.gather(2, part[:, 1:, None].clamp(min=0)).squeeze(2)
        from_the_end = torch.arange(logprobs.shape[1], 0, -1, device=lm.device)
        loss = -(logprobs * (from_the_end <= learned[rows, None])).sum() / learned.sum()
        if torch.is_grad_enabled():
            loss.backward()
        total += loss.detach()
    return accelerator.reduce(total, "sum")


def train(args: Args) -> Path:
    """Fine-tune, or continue to, and return the model's folder."""
    accelerator = runs.connect()
    args, inputs, texts, held_out = prepare(args, accelerator)
    with runs.Run("sft", args, accelerator, inputs) as run:
        if run.finished:
            return run.model_dir
        lm = ppo.load_model(AutoModelForCausalLM, args.base_model, accelerator)
        optimizer = torch.optim.Adam(lm.parameters(), fused=True)
        run.start(lm, optimizer)

        # Epochs follow one another without a gap, so a batch may span two.
        order = [i for epoch in range(args.epochs) for i in ppo.shuffled(len(texts), args.seed, "sft", epoch)]
        num_steps = len(order) // args.batch_size
        for step in run.steps(num_steps):
            lr = args.lr * (1 - step / num_steps)
            batch = [texts[i] for i in order[step * args.batch_size : (step + 1) * args.batch_size]]
            stats = {"train/loss": mean_loss(lm, batch, args.micro_batch_size, accelerator), "lr": lr}
            ppo.adam_step(optimizer, lr, True, accelerator)
            if step == num_steps - 1 and held_out:
                with torch.no_grad():
                    stats["test/loss"] = mean_loss(lm, held_out, args.micro_batch_size, accelerator)
            run.log(step, stats)
            run.end_step(step, {})
        runs.save_language_model(run, lm, inputs.tokenizer)
        return run.model_dir


if __name__ == "__main__":
    runs.main(train, Args)
