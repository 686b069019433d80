"""Whether a run is about to be continued by another trainer or reward function than took its steps so far."""

import json
import math
from contextlib import suppress
from copy import deepcopy
from itertools import combinations
from typing import Any

from lm_human_preference_details.lib import models
from lm_human_preference_details.lib.runs.launch import on_main

TRIES = 8  # of a function that does not repeat its answer, to learn how random it is


class RecordedFunction:
    """A reward function that remembers its last call. A checkpoint keeps that, so training makes no call for it."""

    def __init__(self, function: models.RewardFunction) -> None:
        self.function = function

    def __call__(self, queries: list[str], responses: list[str], /, **fields: list[Any]) -> Any:
        self.arguments = deepcopy([queries, responses, fields])
        self.scores = self.function(queries, responses, **fields)
        return self.scores

    def last_call(self) -> dict[str, Any] | None:
        """None if JSON would change a field, such as a date."""
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(self.arguments)) == self.arguments:
                return {"arguments": self.arguments, "scores": [float(score) for score in self.scores]}
        return None

    def answers_otherwise(self, call: dict[str, Any], file_is_edited: bool) -> bool:
        """The answers also show an edit to a module that it imports. Every process must call this."""

        def ask_again() -> list[float]:
            return models.call_reward_function(self.function, *deepcopy(call["arguments"]))

        scores = call["scores"]
        answers = [ask_again()]
        if on_main(lambda: math.dist(answers[0], scores) <= 1e-4 * math.hypot(*scores)):
            return False
        # A random function never repeats itself, but its stored answer lies among its new ones.
        answers += [ask_again() for _ in range(TRIES - 1)]
        noise = max(math.dist(*pair) for pair in combinations(answers, 2))
        gap = min(math.dist(answer, scores) for answer in answers)
        return on_main(lambda: file_is_edited or gap > 2 * noise)


def find_edits(
    then: dict[str, Any], now: dict[str, Any], function: RecordedFunction | None, call: dict[str, Any] | None
) -> list[str]:
    """What was edited between two records of `config.code_of`. The function's file counts only where no call tells."""
    changed = {part for part in then if then[part] != now.get(part)} - {"release", "is_copy"}
    if then.get("release", "") != now["release"]:  # an upgrade changes our trainers, but not a user's copy
        changed &= {"reward_function", "script"} if then.get("is_copy") or now["is_copy"] else {"reward_function"}
    edited = {"trainer": bool(changed - {"reward_function"}), "reward function": "reward_function" in changed}
    if function and call:
        edited["reward function"] = function.answers_otherwise(call, edited["reward function"])
    return [part for part in edited if edited[part]]
