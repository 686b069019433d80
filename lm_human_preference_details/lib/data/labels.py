"""A source of preference labels -> checked labels in the base model's tokens.

Which of them train and which test is the reward trainer's choice: see `split_labels` in train_reward_accelerate.py.
"""

import hashlib
import operator
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee
from typing import Any

from lm_human_preference_details.lib.data import spacing, turns
from lm_human_preference_details.lib.data.formats import TextFormat
from lm_human_preference_details.lib.data.layouts import ACCEPTED, LabelType, RawLabel, Target, layouts_of, read_label
from lm_human_preference_details.lib.data.records import Record, read_records
from lm_human_preference_details.lib.data.sources import Source, name_of
from lm_human_preference_details.lib.data.tokens import Tokenizer, as_text, chars_for, tokenize
from lm_human_preference_details.lib.messages import UserError, say


@dataclass(slots=True)
class Label:
    type: LabelType
    query: Sequence[int]
    samples: list[Sequence[int]]  # no padding: each has its own length
    target: Target
    others: Sequence[frozenset[int]] = ()  # in each sample, the places of tokens that are not the assistant's


def read_labels(source: Source, rename: Sequence[str] = ()) -> list[RawLabel]:
    """Every label of the source, in its order, or an error that names the first bad one."""
    records, copy = tee(read_records(source, lambda names: bool(layouts_of(names)), rename))
    labels = []
    files = spacing.Files()
    for record, label in zip(records, labels_in(copy), strict=True):
        labels.append(label)
        files.add(record, label.query, label.samples)
    if not labels:
        raise UserError(f"{name_of(source)} has 0 records. It needs labels with the fields: {ACCEPTED}.")
    if (repeats := sum(map(repeats_its_prompt, labels))) == len(labels):
        say(f"{name_of(source)}: every response opens with its prompt, which is read only once")
        return [replace(x, samples=[str(sample)[len(x.query) :] for sample in x.samples]) for x in labels]
    if repeats:
        say(f"{name_of(source)}: in {repeats:,} labels the responses open with the prompt; they are read as they are")
    files.mark_unspaced()
    return labels


def has_labels(source: Source, rename: Sequence[str] = ()) -> bool:
    """Whether the first record is a label, and not only samples that await one."""
    records = read_records(source, lambda names: bool(layouts_of(names)) or "sample0" in names, rename)
    return any(layouts_of(record.fields) for record in islice(records, 1))


def repeats_its_prompt(label: RawLabel) -> bool:
    """As a whole word: "Apple" does not repeat "A"."""
    prompt = label.query
    n = len(label.query)
    return (
        n > 0
        and label.type == "best_of_n"
        and all(
            isinstance(text, str) and text[:n] == prompt and not re.fullmatch("[A-Za-z0-9]{2}", text[n - 1 : n + 1])
            for text in label.samples
        )
    )


def labels_in(records: Iterable[Record]) -> Iterator[RawLabel]:
    first_kind = ""
    needs_prompt = False
    for record in records:
        label = read_label(record)
        kind = f"{label.type} with {len(label.samples)} samples"
        if not first_kind:
            first_kind = kind
            needs_prompt = "prompt" in record.fields
        if kind != first_kind:
            raise record.error(f"it is {kind}, but record 1 is {first_kind}. All must be alike: is a sample missing?")
        if needs_prompt and not record.fields.keys() & {"prompt", "query"}:
            raise record.error("prompt is missing, which the first record has.")
        if not label.query and not all(label.samples):
            raise record.error("the query is empty, and so is a sample: there is no text to score.")
        yield label


def tokenize_labels(
    raw: Sequence[RawLabel],
    tokenizer: Tokenizer,
    query_length: int,
    response_length: int,
    form: TextFormat | None = None,
) -> list[Label]:
    """Cut what is too long, and report what that cost."""
    labels = []
    form = form or TextFormat(tokenizer, query_length, response_length)
    cut_queries = cut_samples = became_identical = identical = 0
    for number, label in enumerate(raw, 1):
        prompt, responses = form.joined(form.checked(label.query), label.samples)
        whole: list[Any] = [prompt, *responses]
        kept: list[Any]
        if form.is_original:
            whole = tokenize(tokenizer, whole, chars_for(max(query_length, response_length)))
            kept = query, *samples = [whole[0][:query_length], *(sample[:response_length] for sample in whole[1:])]
            others = [turns.others_tokens(form, "", response, 0) for response in responses]
        else:
            prompt, *responses = as_text(whole, tokenizer)
            whole = [prompt, *(form.bare(prompt, response) for response in responses)]
            kept = [form.fit(prompt), *(form.fit_response(prompt, response) for response in responses)]
            query, samples = form.split(kept[0], kept[1:])
            others = [turns.others_tokens(form, kept[0], response, len(query)) for response in kept[1:]]
        if not query and not all(samples):
            raise UserError(f"record {number} of the labels: a text has no tokens in this model's vocabulary.")
        cut_queries += kept[0] != whole[0]
        cut_samples += sum(map(operator.ne, kept[1:], whole[1:]))
        became_identical += len(set(map(tuple, samples))) < len(set(map(tuple, whole[1:])))
        identical += len(samples) > 1 and samples.count(samples[0]) == len(samples)
        arrays: list[Sequence[int]] = [array("i", sample) for sample in samples]
        labels.append(Label(label.type, array("i", query), arrays, label.target, others if any(others) else ()))
    say(
        f"Of {len(labels):,} labels, {cut_queries:,} queries were cut to {query_length} tokens and {cut_samples:,} "
        f"responses to {response_length}; in {became_identical:,} labels, two responses became identical by it."
    )
    if identical:
        say(f"In {identical:,}, all responses are the same, which teaches nothing.")
    if alone := sum(not label.query for label in raw):
        say(f"In {alone:,}, there is no query, so each text is read alone.")
    return labels


def labels_fingerprint(labels: Sequence[Label]) -> str:
    """Of the tokens and targets, so the same labels have the same one in any container."""
    digest = hashlib.sha256()
    for label in labels:
        target = label.target if isinstance(label.target, tuple) else float(label.target)
        digest.update(str([label.type, target, list(label.query), *map(list, label.samples)]).encode())
    return digest.hexdigest()
