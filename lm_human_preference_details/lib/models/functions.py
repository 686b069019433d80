"""A user's function as the reward: how it is found, called and checked."""

import importlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from accelerate.utils import gather_object

from lm_human_preference_details.lib.messages import UserError, brief, first_line

RewardFunction = Callable[..., Any]


def load_reward_function(name: str | RewardFunction) -> RewardFunction:
    if callable(name):
        return name
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise UserError(f"--rewards.function is {name!r}; write it as module:name, such as my_rewards:brevity.")
    if os.getcwd() not in sys.path:  # Python puts the script's folder there, not the user's
        sys.path.insert(0, os.getcwd())
    try:
        function = getattr(importlib.import_module(module.removesuffix(".py")), attribute)
    except (Exception, SystemExit) as error:
        raise UserError(f"--rewards.function {name} could not be imported: {describe(error)}") from None
    if not callable(function):
        raise UserError(f"--rewards.function {name} is {brief(function)}, which is not a function.")
    return function


def further_parameters(function: RewardFunction | None) -> dict[str, bool]:
    """Those after the queries and responses, and whether each must be given."""
    with suppress(ValueError, TypeError):  # a built-in has no signature
        further = list(inspect.signature(function).parameters.values())[2:]  # type: ignore[arg-type]
        return {each.name: each.default is each.empty for each in further if "*" not in str(each).split(each.name)[0]}
    return {}


def describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"


def problem_with_scores(scores: object, responses: list[str]) -> str | None:
    if not isinstance(scores, list | tuple):
        return f"returned {brief(scores)}; it must return a list of {len(responses)} numbers"
    if len(scores) != len(responses):
        return f"returned {len(scores)} scores for {len(responses)} responses"
    for score, response in zip(scores, responses, strict=True):
        if not hasattr(score, "__float__") or not math.isfinite(score):
            return f"returned {brief(score)} for the response {brief(response)}; a score must be a finite number"
    return None


def call_reward_function(
    function: RewardFunction, queries: list[str], responses: list[str], fields: dict[str, list[Any]] | None = None
) -> list[float]:
    """Every process must call this, and a failure on one stops them all."""
    try:
        result = function(list(queries), list(responses), **fields or {})
        scores = result.tolist() if hasattr(result, "tolist") else result
        problem = problem_with_scores(scores, responses)
    except (Exception, SystemExit) as error:
        problem = f"raised {describe(error)}"
    if problems := [found for found in gather_object([problem]) if found]:
        raise UserError(f"--rewards.function {problems[0]}. The last checkpoint is untouched.")
    return [float(score) for score in scores]
