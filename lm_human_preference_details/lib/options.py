"""What an option says of itself at its field: its range, and whether a run may be continued with another value."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Annotated, Any, ClassVar, Protocol, TypeVar, get_args, get_type_hints

from lm_human_preference_details.lib.messages import name_of

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("1 or more", lambda x: x >= 1)]
Whole = Annotated[int, Range("0 or more", lambda x: x >= 0)]
NonNegative = Annotated[float, Range("0 or more", lambda x: x >= 0)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
Fraction = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Share = Annotated[float, Range("0 or more, and below 1", lambda x: 0 <= x < 1)]

FREE = object()
Free = Annotated[T, FREE]  # it changes no result beyond rounding, so it may differ when a run is continued


class Options(Protocol):
    """A script's dataclass. A field may be a further one, a group such as `task`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


A = TypeVar("A", bound=Options)


def as_dict(args: Options) -> dict[str, Any]:
    """For JSON. Data and functions that were given from Python go by a name."""

    def plain(name: str, value: Any) -> Any:
        if is_dataclass(value):
            return as_dict(value)  # type: ignore[arg-type]
        if callable(value):
            return f"{value.__module__}:{getattr(value, '__name__', type(value).__name__)}"
        return name_of(value) if name.endswith("dataset") and value is not None else value

    return {option.name: plain(option.name, getattr(args, option.name)) for option in fields(args)}


def changed(args: A, values: dict[str, Any]) -> A:
    """A copy of `args` with other values, by their dotted names."""
    for name, value in values.items():
        group, _, rest = name.partition(".")
        args = replace(args, **{group: changed(getattr(args, group), {rest: value}) if rest else value})
    return args


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"ppo": {"lr": 1}} -> {"ppo.lr": 1}"""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def defaults_of(args: Options) -> dict[str, Any]:
    """Those of its class, by their dotted names."""
    kind: Any = type(args)
    return flatten(as_dict(kind()))


def marks_of(args: Options) -> dict[str, list[object]]:
    """For each option, by its dotted name, the parts of its type: its Range and FREE are among them."""

    def parts(hint: Any) -> Any:
        if isinstance(hint, type) and is_dataclass(hint):
            return {name: parts(inner) for name, inner in get_type_hints(hint, include_extras=True).items()}
        return [hint, *(part for inner in get_args(hint) for part in parts(inner))]

    return flatten(parts(type(args)))
