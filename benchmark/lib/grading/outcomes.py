"""All that one call of a function does, as named numbers: its results, their gradients, and what it changes."""

import inspect
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import is_dataclass
from types import ModuleType
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lib.grading.cases import Mismatch, compare
from lib.grading.examples import shown

__all__ = ["cloned", "compare_in_full", "compare_outcomes", "numbers_in", "outcome"]


def parameters_of(thing: Any) -> dict[str, nn.Parameter]:
    if isinstance(thing, torch.optim.Optimizer):
        return {f"parameter {n}": x for n, x in enumerate(thing.param_groups[0]["params"])}
    return dict(thing.named_parameters()) if hasattr(thing, "training") else {}  # a module, once it is made


def cloned(args: Sequence[Any], keep: Sequence[Any] = (), into: ModuleType | None = None) -> list[Any]:
    """A deep copy that keeps gradients. With `into`, options and models are of that script's own classes."""
    memo = {id(x): x for x in (*keep, *(x for x in args if isinstance(x, Accelerator | PreTrainedTokenizerBase)))}
    for each in args:
        if isinstance(each, Tensor):
            memo[id(each)] = each.detach().clone().requires_grad_(each.requires_grad)
        for parameter in parameters_of(each).values():
            deepcopy(parameter, memo).grad = None if parameter.grad is None else parameter.grad.clone()
    copies = deepcopy([getattr(x, "optimizer", x) for x in args], memo)  # without accelerate's wrapper
    return [translated(each, into) for each in copies] if into else copies


def translated(thing: Any, script: ModuleType) -> Any:
    kind: Any = getattr(script, type(thing).__name__, None)
    if kind and is_dataclass(thing):
        own = kind()  # so that its further options have their defaults
        vars(own).update({name: translated(value, script) for name, value in vars(thing).items()})
        return own
    if kind and isinstance(thing, nn.Module):
        thing.__class__ = kind
    return thing


def numbers_in(value: Any, name: str, parts: Sequence[str] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor | int | float) or (isinstance(value, list) and all(type(x) is int for x in value)):
        yield name, torch.as_tensor(value).clone()
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from numbers_in(item, f"{name} {key}")
    elif isinstance(value, tuple | list):
        for n, item in enumerate(value):
            yield from numbers_in(item, parts[n] if n < len(parts) else f"{name}, part {n}")


def outcome(name: str, function: Any, args: list[Any], options: dict[str, Any], parts: Sequence[str]) -> dict[str, Any]:
    given = inspect.signature(function).bind(*args, **options).arguments
    with torch.random.fork_rng():
        torch.manual_seed(0)
        result = function(*args, **options)
    if name.endswith("__init__"):
        return starting_point(args[0])
    if name == "hidden_states" and isinstance(result, Tensor) and result.ndim == 3:  # those of padding may be anything
        result = result * (given["tokens"][:, -result.shape[1] :, None] >= 0)
    found = dict(numbers_in(result, parts[0] if len(parts) == 1 else "the result", parts if len(parts) > 1 else ()))
    leaves = {f"`{key}`": x for key, x in given.items() if isinstance(x, Tensor)}
    leaves |= {key: x for each in args for key, x in parameters_of(each).items()}
    found |= gradients(found, {key: x for key, x in leaves.items() if x.requires_grad})
    for key, x in leaves.items():
        found[f"{key} after the call"] = x
        if x.requires_grad:
            found[f"the gradient that the call leaves on {key}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return found


def gradients(results: dict[str, Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of one weighted sum of each result, since equal numbers may still teach differently."""
    found: dict[str, Tensor] = {}
    for name, x in results.items():
        if leaves and x.requires_grad:
            weights = torch.arange(x.numel(), device=x.device).cos().view_as(x)
            each = torch.autograd.grad(x, [*leaves.values()], weights, retain_graph=True, materialize_grads=True)
            found |= {f"the gradient of {name} on {key}": grad for key, grad in zip(leaves, each, strict=True)}
    return found


def starting_point(model: nn.Module) -> dict[str, Tensor]:
    found = {"whether dropout is on": torch.tensor(any(x.training for x in model.modules() if type(x) is nn.Dropout))}
    for key, x in model.named_parameters():
        found |= {
            f"whether {key} trains": torch.tensor(x.requires_grad),
            f"the size of {key}": x.square().mean().sqrt(),
        }
    return found


def compare_outcomes(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, wanted in expected.items():
        if name not in actual:
            cause = "none flows, as after .detach() or .item()" if "gradient" in name else "it is missing"
            raise Mismatch(f"{name}: {cause}")
        size = wanted.double().abs().max().item() if wanted.numel() and wanted.is_floating_point() else 0
        share = 0.6 if name.startswith("the size of") else 1e-4  # a random head has a random size
        compare(name, actual[name], wanted, 1e-5 + share * size)


def compare_in_full(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """For a tiny input, where the message has room for both answers."""
    for name, wanted in expected.items():
        try:
            compare_outcomes(actual, {name: wanted})
        except Mismatch:
            if name not in actual:
                raise
            raise Mismatch(f"{name}:\n    right: {shown(wanted)}\n    yours: {shown(actual[name])}") from None
