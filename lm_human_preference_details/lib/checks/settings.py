"""Options that cannot work, alone or together, and the values that would."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from lm_human_preference_details.lib import data
from lm_human_preference_details.lib.architectures import check_context
from lm_human_preference_details.lib.messages import UserError, flag, say
from lm_human_preference_details.lib.options import Options, Range, as_dict, defaults_of, flatten, marks_of
from lm_human_preference_details.lib.protocols import PolicyOptions, RewardOptions, StageOptions, TaskOptions


def check_ranges(args: Options) -> None:
    marks = marks_of(args)
    for option, value in flatten(as_dict(args)).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{flag(option)} is {value}; it must be a finite number.")
        for mark in marks.get(option, ()):
            if isinstance(mark, Range) and value is not None and not mark.holds(value):
                raise UserError(f"{flag(option)} is {value}; it must be {mark.words}.")


@contextmanager
def flags_of(stage: str, group: Any) -> Iterator[None]:
    """Under train_both, a message must name a stage's own flags as they are typed there: --lr as --reward.lr."""
    names = "|".join(option.name.replace("_", "-") for option in fields(group))
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(rf"--(?=(no-)?({names})\b(?!-))", f"--{stage}.", str(error))) from None


def check_preset(args: StageOptions, preset_args: Callable[[str], Options]) -> None:
    """`Args(preset="demo")` names a preset, and has none of its settings."""
    given = flatten(as_dict(args))
    wanted = flatten(as_dict(preset_args(args.preset)))
    plain = defaults_of(args)
    own = [name for name in given if wanted[name] != plain[name] and name != "preset"]
    if any(given[name] == plain[name] for name in own) and not any(given[name] == wanted[name] for name in own):
        raise UserError(
            f"preset={args.preset!r} alone sets nothing. In Python, start from preset_args({args.preset!r})."
        )


def check_task(task: TaskOptions, config: PretrainedConfig, tokenizer: data.Tokenizer) -> None:
    for option in ("query_prefix", "query_suffix", "start_text", "end_text", "truncate_token"):
        if "\\n" in str(getattr(task, option)):
            say(f"{flag('task.' + option)} holds a backslash and an n. For a line break, write $'\\n' in the shell.")
    for option in ("start_text", "end_text"):
        check_token(option, getattr(task, option), config, tokenizer)
    affixes = data.encode(tokenizer, [task.query_prefix, task.query_suffix])
    check_context(config, task.query_length + task.response_length, sum(map(len, affixes)))


def check_token(option: str, token: int | str | None, config: PretrainedConfig, tokenizer: data.Tokenizer) -> None:
    try:
        token = data.token_id(tokenizer, token)
    except UserError as error:
        raise UserError(f"{flag('task.' + option)}: {error}. Give one that is, or None.") from None
    if token is not None and not 0 <= token < config.vocab_size:
        raise UserError(f"{flag('task.' + option)} is {token}; this model's ids run from 0 to {config.vocab_size - 1}.")


def check_stage(args: StageOptions, config: PretrainedConfig, form: data.TextFormat) -> None:
    """The options that depend on the base model."""
    check_task(args.task, config, tokenizer := form.tokenizer)
    check_context(config, form.query_length + form.response_length, len(form.closing))
    if form.chat and (args.task.start_text or args.task.end_text):
        raise UserError("--task.start-text and --task.end-text would cut the chat template. Leave them out.")
    if args.task.stop_at_eos and not form.end_tokens:
        raise UserError(f"{args.base_model} has no end-of-text token to stop at. Add --task.no-stop-at-eos.")
    if hasattr(args, "ppo"):  # no reward model depends on it
        check_token("truncate_token", args.task.truncate_token, config, tokenizer)
    if args.lora_rank and args.num_frozen_layers:
        raise UserError("give --lora-rank or --num-frozen-layers, not both: adapters leave every layer as it is.")
    if (count := args.num_frozen_layers) > config.num_hidden_layers:
        raise UserError(f"--num-frozen-layers is {count}, and the model has {config.num_hidden_layers} layers.")


def check_reward_settings(args: RewardOptions, num_processes: int) -> None:
    check_ranges(args)
    if args.label_dataset in (None, ""):
        raise UserError("--label-dataset is needed: a file, a URL or a hub data set of your preferences.")
    if args.batch_size < num_processes:
        raise UserError(f"--batch-size {args.batch_size} leaves processes idle; use {num_processes} or more.")
    if args.batch_size % args.num_shards:
        raise UserError(f"--num-shards {args.num_shards} must divide --batch-size {args.batch_size}.")
    if args.normalizes and max(args.normalize_samples, args.rollout_batch_size) < 2:
        raise UserError("one sample has no deviation. Set --normalize-samples to 2 or more, or to 0 for none.")


def check_policy_settings(args: PolicyOptions, num_processes: int) -> None:
    check_ranges(args)
    ppo = args.ppo
    task = args.task
    if args.rewards.function and args.rewards.trained_model:
        raise UserError("give --rewards.function or --rewards.trained-model, not both.")
    if args.rewards.function and args.reward_bits:
        raise UserError("--reward-bits quantises a reward model, and with --rewards.function there is none.")
    if args.rewards.function and args.rewards.good_class:
        raise UserError("--rewards.good-class names a classifier's class, and with --rewards.function there is none.")
    if bool(ppo.ptx_coef) != bool(ppo.ptx_dataset):
        raise UserError("--ppo.ptx-coef above 0 and --ppo.ptx-dataset go together: give both, or neither.")
    if ppo.batch_size // ppo.nminibatches < num_processes:
        raise UserError(
            f"--ppo.batch-size {ppo.batch_size} over --ppo.nminibatches {ppo.nminibatches} leaves some of "
            f"{num_processes} processes idle. Use a batch of {num_processes * ppo.nminibatches} or more."
        )
    slices = ppo.num_shards * ppo.nminibatches
    described = f"--ppo.num-shards {ppo.num_shards} x --ppo.nminibatches {ppo.nminibatches}"
    if ppo.whiten_rewards and ppo.batch_size < 8 * slices:
        raise UserError(
            f"whitening rewards needs 8 episodes in each shard's minibatch, and --ppo.batch-size {ppo.batch_size} over "
            f"{described} gives fewer. Use a batch of {8 * slices} or more, fewer shards, or --ppo.no-whiten-rewards."
        )
    if ppo.batch_size % slices:
        below = ppo.batch_size // slices * slices
        near = f"{below} or {below + slices}" if below else slices
        raise UserError(f"--ppo.batch-size {ppo.batch_size} does not split evenly over {described}; {near} would.")
    if ppo.batch_size < 2 * slices:
        problem = (
            f"--ppo.batch-size {ppo.batch_size} over {described} leaves each episode alone, and whitening then erases "
            f"its score. Use fewer of those, such as --ppo.num-shards 1, or a batch of {2 * slices} or more."
        )
        if not Path(args.run_dir or "", "policy/config.json").expanduser().exists():
            raise UserError(problem)
        say(f"Warning: {problem}")  # a stored run goes on as it began
    if task.truncate_token not in (None, "") and task.truncate_after >= task.response_length:
        raise UserError(
            f"--task.truncate-after is {task.truncate_after} and responses have {task.response_length} tokens, so "
            f"every score would be the penalty. Use 0 to {task.response_length - 1}, or --task.truncate-token None."
        )
    if args.rewards.kl_target is not None and args.rewards.kl_horizon <= 0.2 * ppo.batch_size:
        raise UserError(
            f"--rewards.kl-horizon {args.rewards.kl_horizon} is so short that one update could make the KL coefficient "
            f"negative. Use {ppo.batch_size // 5 + 1} or more."
        )
