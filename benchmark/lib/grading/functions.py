"""A copy's functions, each tried alone: on a tiny input, and on what the shipped script gives it in a replay."""

import inspect
import re
import textwrap
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce, wraps
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from lib.grading.cases import Mismatch
from lib.grading.examples import Example, make_examples
from lib.grading.hints import PASSAGES
from lib.grading.outcomes import cloned, compare_in_full, compare_outcomes, numbers_in, outcome
from lib.grading.replay import Replay

__all__ = ["RIGHT", "UNWRITTEN", "WRONG", "Grader", "describe", "first_other_input"]

RIGHT = "right"
WRONG = "wrong"
UNWRITTEN = "not yet written"
UNTRIED = "left to the replay"
# In the algorithm's order, with names for what each returns. A trainer has those that it needs.
FUNCTIONS = {
    "pad_left": ["the rows"],
    "make_query": ["the query"],
    "next_batch": ["the queries", "the contexts"],
    "hidden_states": ["the states"],
    "sample_responses": ["the responses"],
    "RewardModel.__init__": [],
    "RewardModel.forward": ["the scores"],
    "sample_episodes": [],
    "normalize": [],
    "label_rewards": ["the scores"],
    "preference_loss": ["the losses"],
    "Policy.__init__": [],
    "Policy.forward": ["the log-probabilities", "the entropies", "the values"],
    "collect_rollout": ["the contexts", "the responses", "logprobs", "ref_logprobs", "the values"],
    "truncate_responses": ["the truncated responses", "which responses end"],
    "score_responses": ["the scores", "which responses end"],
    "shape_rewards": ["the rewards"],
    "whiten": ["the result"],
    "estimate_advantages": ["the advantages"],
    "advantages_and_returns": ["the advantages", "the returns"],
    "policy_loss": ["the loss", "the clipped share"],
    "value_loss": ["the loss", "the clipped share"],
    "ppo_loss": ["the loss", "the statistic"],
    "backward_loss": ["the statistic"],
    "adam_step": [],
    "statistics": ["the statistic"],
    "adapt_kl_coef": ["the new coefficient"],
}
COSTLY_CALLS = (1, 2, 3, 6, 12, 40)  # of a function that takes a model, these calls of each replay are tried


def find(script: ModuleType, name: str) -> Any:
    return reduce(lambda owner, part: vars(owner).get(part) if owner else None, name.split("."), script)  # type: ignore


def swapped(script: ModuleType, name: str, function: Any) -> Any:
    owner, _, attribute = name.rpartition(".")
    return patch.object(find(script, owner) if owner else script, attribute, function)


def reading_for(function: Any) -> str:
    """An exercise's passage, or else the details that the function's comments name."""
    details = re.findall(r"# (Detail \d+):", inspect.getsource(function))
    passage = PASSAGES.get(function.__qualname__) or ", ".join(details).lower()
    return f"Read {passage} in docs/details.md." if passage else ""


def describe(error: BaseException, script: ModuleType) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script.__file__]
    return f"{f'line {lines[-1]}' if lines else 'it'} raised {type(error).__name__}: {error}"


def attempt_example(name: str, example: Example, script: ModuleType) -> dict[str, Any]:
    args = cloned(list(example.arguments.values()), into=script)
    return outcome(name, find(script, name), args, {}, FUNCTIONS[name])


class Grader:
    def __init__(self, shipped: ModuleType, copy: ModuleType) -> None:
        self.shipped = shipped
        self.copy = copy
        self.is_trying = False
        self.ours = {name: function for name in FUNCTIONS if (function := find(shipped, name))}
        self.marks = dict.fromkeys(self.ours, (RIGHT, ""))
        self.misfits: set[str] = set()  # they raised what a function does whose inputs have gained a part
        for name, ours in self.ours.items():
            if not callable(theirs := find(copy, name)):
                self.marks[name] = UNTRIED, "the copy has no function of this name"
            elif list(inspect.signature(theirs).parameters) != list(inspect.signature(ours).parameters):
                self.marks[name] = UNTRIED, "it has another signature"

    def marked(self, *marks: str) -> list[str]:
        return [name for name, (mark, _) in self.marks.items() if mark in marks]

    def try_examples(self) -> None:
        examples = make_examples()
        for name in self.marked(RIGHT):
            if example := examples.get(name):
                self.grade(name, partial(attempt_example, name, example), example)

    @contextmanager
    def grading(self, replay: Replay) -> Iterator[None]:
        """Within this, a call of one of the shipped functions also tries the copy's."""
        self.replay = replay
        self.calls = Counter[str]()
        with ExitStack() as stack:
            for name in self.marked(RIGHT):
                stack.enter_context(swapped(self.shipped, name, self.watcher(name)))
            yield

    def watcher(self, name: str) -> Callable[..., Any]:
        ours = self.ours[name]

        @wraps(ours)
        def watched(*args: Any, **options: Any) -> Any:
            if self.is_trying or self.marks[name][0] != RIGHT:
                return ours(*args, **options)
            self.calls[name] += 1
            is_cheap = not any(isinstance(each, nn.Module | torch.optim.Optimizer) for each in args)
            if not (self.calls[name] in COSTLY_CALLS or (is_cheap and self.calls[name] <= 100)):
                return ours(*args, **options)
            start = self.replay.position
            read = list[Any]()
            before = [read if isinstance(each, Iterator) else each for each in args]
            kept = cloned(before, keep=[read])
            result = ours(*(noting(x, read) if isinstance(x, Iterator) else x for x in args), **options)
            end = self.replay.position
            self.is_trying = True  # the functions that this one calls have been tried
            self.grade(name, lambda script: self.attempt(script, name, kept, read, options, start))
            self.replay.position = end
            self.is_trying = False
            return result

        return watched

    def attempt(self, script: ModuleType, name: str, args: Any, read: Any, options: Any, start: Any) -> dict[str, Any]:
        args = [iter(read) if each is read else each for each in cloned(args, keep=[read], into=script)]
        self.replay.position = start
        self.replay.distributions = []
        found = outcome(name, find(script, name), args, options, FUNCTIONS[name])
        return found | {f"the probabilities of draw {n}": x for n, x in enumerate(self.replay.distributions)}

    def grade(self, name: str, attempt: Callable[[ModuleType], dict[str, Any]], example: Example | None = None) -> None:
        """First with our versions of all that it calls; then with its own, in case the two were changed together."""
        expected = attempt(self.shipped)
        errors = []
        compare = compare_in_full if example else compare_outcomes
        for replaced in (self.marked(RIGHT, WRONG, UNWRITTEN), self.marked(WRONG, UNWRITTEN)):
            try:
                with self.with_ours([other for other in replaced if other != name and "__init__" not in other]):
                    return compare(attempt(self.copy), expected)
            except (Exception, SystemExit) as error:
                errors.append(error)
        if isinstance(errors[0], NotImplementedError):
            self.marks[name] = UNWRITTEN, ""
        else:
            self.marks[name] = WRONG, self.remark(name, errors[0], example)
            self.misfits |= {name} if isinstance(errors[-1], AttributeError | TypeError) else set()

    def remark(self, name: str, error: BaseException, example: Example | None) -> str:
        problem = describe(error, self.copy).rstrip(".")
        reading = reading_for(self.ours[name])
        if example is None:
            return f"{problem}. {reading}"
        lines = [*(f"    {line}" for line in example.lines()), problem, reading]
        return "given\n" + textwrap.indent("\n".join(lines), "    ")

    @contextmanager
    def with_ours(self, names: Collection[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(swapped(self.copy, name, self.ours[name]))
            yield

    def excuse_misfits(self) -> None:
        """For when the whole replay has passed."""
        for name in self.misfits:
            self.marks[name] = UNTRIED, "it needs more than the shipped script gives it"


def noting(stream: Iterator[Any], read: list[Any]) -> Iterator[Any]:
    for item in stream:
        read.append(item)
        yield item


def calls_by_train(script: ModuleType, names: Collection[str], replay: Replay) -> list[tuple[str, dict[str, Any]]]:
    calls = []
    depth = [0]

    def watcher(name: str, function: Any) -> Callable[..., Any]:
        def watched(*args: Any, **options: Any) -> Any:
            if not depth[0]:
                given = inspect.signature(function).bind(*args, **options).arguments
                calls.append((name, {k: x for key, value in given.items() for k, x in numbers_in(value, f"`{key}`")}))
            depth[0] += 1
            result = function(*args, **options)
            depth[0] -= 1
            return result

        return watched

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(swapped(script, name, watcher(name, find(script, name))))
        replay.train(script)
    return calls


def first_other_input(grader: Grader, ours: Replay, theirs: Replay) -> str:
    """If all functions are right, the fault lies between them: where does `train` first hand one something else?"""
    expected = calls_by_train(grader.shipped, grader.marked(RIGHT), ours)
    for name, given in calls_by_train(grader.copy, grader.marked(RIGHT), theirs):
        if (index := next((n for n, (other, _) in enumerate(expected) if other == name), None)) is not None:
            try:
                compare_outcomes(given, expected.pop(index)[1])
            except Mismatch as error:
                return f"`train` gives {name} another {error}. {reading_for(grader.shipped.train)}"
    return ""
