"""The policy stage's options -> its queries and its reward."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from accelerate import Accelerator
from transformers import PretrainedConfig

from lm_human_preference_details.lib import checks, data, earlier, models, runs
from lm_human_preference_details.lib.inputs.start import (
    PAPER_PENALTY,
    Presets,
    checked_start,
    load_format,
    resolved_penalty,
)
from lm_human_preference_details.lib.messages import say
from lm_human_preference_details.lib.options import changed
from lm_human_preference_details.lib.protocols import Penalty, PolicyOptions
from lm_human_preference_details.lib.runs.config import code_hash
from lm_human_preference_details.lib.runs.discovery import reward_stage_of
from lm_human_preference_details.lib.runs.edits import RecordedFunction

A = TypeVar("A", bound=PolicyOptions)


@dataclass
class PolicyInputs(Generic[A]):
    args: A  # with no option left open
    tokenizer: data.Tokenizer
    texts: data.Texts  # the queries
    eval_texts: data.Texts | None
    preview_texts: data.Texts | None
    ptx_texts: data.Texts | None
    reward_model: str  # empty if there is a function
    reward_function: RecordedFunction | None
    fingerprints: dict[str, str] = field(default_factory=dict)  # for config.json: a continued run must find the same
    notes: dict[str, Any] = field(default_factory=dict)


class PolicyTexts(NamedTuple):
    queries: data.Texts | None  # None if no source was given
    held_out: data.Texts | None
    previews: data.Texts | None
    pretraining: data.Texts | None


def load_policy_inputs(given: A, preset_args: Presets, accelerator: Accelerator) -> PolicyInputs[A]:
    args = checked_start(given, "policy", preset_args)
    checks.check_policy_settings(args, accelerator.num_processes)
    R = args.task.response_length
    T = args.task.query_length + R
    function = models.load_reward_function(args.rewards.function) if args.rewards.function else None
    reward_model = "" if function else runs.on_main(lambda: choose_reward_model(args))  # one choice for all
    reward_config = models.load_reward_config(reward_model, T) if reward_model else None

    source = args.task.query_dataset
    rename = args.rename_fields
    if source in (None, ""):  # The queries are then the prompts of the reward model's labels.
        source = runs.labels_of(reward_config)
        rename = rename or getattr(reward_config, "rename_fields", ())
    texts = load_policy_texts(args, source, rename, models.further_parameters(function))
    assert texts.queries is not None
    tokenizer = texts.queries.tokenizer

    config = models.load_config(args.base_model)
    fitting = models.fit_micro_batch(config, T, T if texts.pretraining else R, accelerator.device)
    filled_in = {
        "ppo": changed(args.ppo, models.micro_batch_sizes(args.ppo, fitting)),
        "task.truncate_token": data.token_id(tokenizer, args.task.truncate_token),
        "task.penalty_reward_value": choose_penalty(args, reward_config),
        "rewards.trained_model": data.absolute(reward_model) or None,
        "rewards.good_class": choose_good_class(args, reward_config),
    }
    inputs = PolicyInputs(
        args=changed(args, filled_in),
        tokenizer=tokenizer,
        texts=texts.queries,
        eval_texts=texts.held_out,
        preview_texts=texts.previews,
        ptx_texts=texts.pretraining,
        reward_model=reward_model,
        reward_function=RecordedFunction(function) if function else None,
    )
    inputs.fingerprints = fingerprints_of(inputs, reward_config)
    inputs.notes = {
        "rewards.label_dataset": reward_stage_of(reward_config).get("label_dataset"),
        "text_format": inputs.texts.format.record(),
        "end_tokens": list(inputs.texts.format.end_tokens),
        "code.reward_function": code_hash(function),
    }
    return inputs


def choose_reward_model(args: PolicyOptions) -> str:
    """The one that was asked for, else this run's own, else the newest under runs/ for this task."""
    name = args.rewards.trained_model or runs.own_reward_model(args.run_dir) or runs.newest_reward_model(args)
    folder = runs.reward_model_in(name)
    say(f"Reward model: {folder}")
    return folder


def choose_penalty(args: PolicyOptions, reward_config: PretrainedConfig | None) -> Penalty:
    """Under `auto`, a run that has begun keeps its rule. A function has no `reward_config`."""
    stored = runs.stored_options(args.run_dir, "policy")
    began_with = stored["task.penalty_reward_value"] if "ppo.batch_size" in stored else None
    if args.task.penalty_reward_value == "auto" and began_with in (PAPER_PENALTY, "lowest"):
        return began_with
    is_outside_reward = not hasattr(reward_config, "score_offset")
    return resolved_penalty(args.task.penalty_reward_value, is_outside_reward)


def choose_good_class(args: PolicyOptions, reward_config: PretrainedConfig | None) -> str | None:
    """The class that was asked for, else the one that this run began with, else the one named positive."""
    if reward_config is None:
        return None
    stored = runs.stored_options(args.run_dir, "policy")
    has_begun = stored.get("rewards.trained_model")
    began_with = earlier.good_class(stored, models.classes_of(reward_config)) if has_begun else None
    return models.good_class(reward_config, args.rewards.good_class or began_with)


def load_policy_texts(args: PolicyOptions, source: Any, rename: Sequence[str], wanted: dict[str, bool]) -> PolicyTexts:
    """`wanted` are the further fields that a reward function takes, and whether each must be given."""
    config, form = load_format(args, "policy")
    tokenizer = form.tokenizer
    if args.initial_policy:
        checks.check_same_tokens(*models.load_base_model_parts(args.initial_policy), config, tokenizer)
    Q = args.task.query_length
    T = Q + args.task.response_length

    queries = data.load_texts(source, tokenizer, Q, form, rename, wanted) if source is not None else None
    held_out = data.load_texts(args.eval_dataset, tokenizer, Q, form, rename, wanted) if args.eval_dataset else None
    checks.check_fields(wanted, queries, held_out)
    previews = data.load_texts(args.preview_dataset, tokenizer, Q, form, rename) if args.preview_dataset else None
    plain = replace(form, query_length=T, chat=False, query_keep="start")
    pretraining = data.load_texts(args.ppo.ptx_dataset, tokenizer, T, plain, rename) if args.ppo.ptx_dataset else None
    checks.check_pretraining_texts(pretraining)
    return PolicyTexts(queries, held_out, previews, pretraining)


def fingerprints_of(inputs: PolicyInputs[A], reward_config: PretrainedConfig | None) -> dict[str, str]:
    args = inputs.args
    fingerprints = models.fingerprints(
        {
            "base_model": args.base_model,
            "initial_policy": args.initial_policy,
            "eval_dataset": inputs.eval_texts,
            "rewards.trained_model": inputs.reward_model,
            "task.query_dataset": inputs.texts,
            "ppo.ptx_dataset": inputs.ptx_texts,
        }
    )
    if good := args.rewards.good_class:
        say(f"The score is the log-odds of its class {good}")
        fingerprints["rewards.good_class"] = "last" if good == models.classes_of(reward_config)[-1] else "first"
    if reward_config:
        foreign = models.foreign_tokenizer(inputs.reward_model, inputs.tokenizer)
        fingerprints["rewards.trained_model"] += earlier.misreading_mark(reward_config, foreign)
    return fingerprints
