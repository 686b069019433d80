"""The reward stage's options -> its labels, and the queries on which it normalises. DPO reads the same labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from accelerate import Accelerator

from lm_human_preference_details.lib import checks, data, models, runs
from lm_human_preference_details.lib.data.layouts import RawLabel
from lm_human_preference_details.lib.data.sources import checksum, copy_of, is_url
from lm_human_preference_details.lib.inputs.start import Presets, checked_start, load_format, resolved_penalty
from lm_human_preference_details.lib.options import changed
from lm_human_preference_details.lib.protocols import RewardOptions
from lm_human_preference_details.lib.runs.privacy import public_url

A = TypeVar("A", bound=RewardOptions)
Split = tuple[list[RawLabel], list[RawLabel]]  # the labels that train, and those that test


@dataclass
class RewardInputs(Generic[A]):
    args: A  # with no option left open
    tokenizer: data.Tokenizer
    texts: data.Texts | None  # the queries to normalise on
    train: Sequence[data.Label]
    test: Sequence[data.Label]
    fingerprints: dict[str, str]  # for config.json, like the notes: a continued run must find the same
    notes: dict[str, Any]


def load_reward_inputs(
    given: A,
    preset_args: Presets,
    split_labels: Callable[[list[RawLabel], A], Split],
    accelerator: Accelerator,
    stage: str = "reward",
) -> RewardInputs[A]:
    """The `stage` is reward or dpo."""
    args = checked_start(given, stage, preset_args)
    checks.check_reward_settings(args, accelerator.num_processes)
    train, test = split_labels(data.read_labels(args.label_dataset, args.rename_fields), args)
    config, form = load_format(args, stage)
    if stage == "reward":
        checks.check_reward_head(config)
    tokenizer = form.tokenizer
    Q = args.task.query_length
    R = args.task.response_length

    labels = data.tokenize_labels(train + test, tokenizer, Q, R, form)
    longest = max(len(label.query) + sum(map(len, label.samples)) for label in labels)
    targets = {label.target for label in labels}
    checks.check_labels(labels[: len(train)], targets, longest, getattr(config, "window_size", None))
    runs.show_row("A label's query and first response", tokenizer, [*labels[0].query, *labels[0].samples[0]])
    queries = args.label_dataset if args.task.query_dataset in (None, "") else args.task.query_dataset
    texts = data.load_texts(queries, tokenizer, Q, form, args.rename_fields) if args.normalizes else None

    fitting = models.fit_micro_batch(config, max(longest, Q + R), 0, accelerator.device)
    filled_in = {
        **models.micro_batch_sizes(args, fitting),
        "labels.num_train": len(train),
        "task.penalty_reward_value": resolved_penalty(args.task.penalty_reward_value, is_outside_reward=False),
    }
    fingerprints = models.fingerprints({"base_model": args.base_model, "task.query_dataset": texts})
    fingerprints["label_dataset"] = data.labels_fingerprint(labels)
    return RewardInputs(
        args=changed(args, filled_in),
        tokenizer=tokenizer,
        texts=texts,
        train=labels[: len(train)],
        test=labels[len(train) :],
        fingerprints=fingerprints,
        notes=notes_on(args.label_dataset, labels, form),
    )


def notes_on(source: Any, labels: Sequence[data.Label], form: data.TextFormat) -> dict[str, Any]:
    notes = {"label_type": labels[0].type, "label_source": data.absolute(source), "text_format": form.record()}
    if is_url(source) and public_url(source) != source:
        notes["label_sha256"] = checksum(copy_of(source))  # By this, PPO finds the download again.
    return notes
