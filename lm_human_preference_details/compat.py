"""Released names whose work has moved. Nothing imports this module until a program asks for one of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any

from accelerate import Accelerator

from lm_human_preference_details import data, options, runs
from lm_human_preference_details import train_both_accelerate as both
from lm_human_preference_details.extras.lib import tensors
from lm_human_preference_details.extras.reading.candidates import Candidates, read_candidates  # noqa: F401
from lm_human_preference_details.extras.reading.demonstrations import Demonstration, load_demonstrations  # noqa: F401
from lm_human_preference_details.models import (  # noqa: F401 - released under `checks`
    call_reward_function,
    foreign_tokenizer,
    load_base_model_parts,
    load_classifier_config,
    load_pretrained,
    load_tokenizer,
)

policy, reward = both.train_policy, both.train_reward


@dataclass
class Inputs:
    """Each script now has an Inputs of its own."""

    tokenizer: Any
    texts: Any
    fingerprints: dict[str, str]
    notes: dict[str, Any] = field(default_factory=dict)
    train: Sequence[data.Label] = ()
    test: Sequence[data.Label] = ()
    reward_model: str = ""
    reward_function: Any = None
    ptx_texts: data.Texts | None = None
    preview_texts: data.Texts | None = None


def filled(target: Any, source: Any) -> Any:
    """`target` with the values that `source` has for its fields. A copied trainer has dataclasses of its own."""
    shared = {each.name: getattr(source, each.name) for each in fields(target) if hasattr(source, each.name)}
    inner = {name: filled(getattr(target, name), value) for name, value in shared.items() if is_dataclass(value)}
    return replace(target, **shared | inner)


def prepare(trainer: Any, args: Any, accelerator: Accelerator) -> tuple[Any, Inputs]:
    resolved, inputs = trainer.load_inputs(filled(trainer.Args(), args), accelerator)
    return filled(args, resolved), Inputs(**{name: x for name, x in vars(inputs).items() if name != "eval_texts"})


def prepare_reward(args: Any, accelerator: Accelerator) -> tuple[Any, Inputs]:
    return prepare(reward, args, accelerator)


def prepare_policy(args: Any, accelerator: Accelerator) -> tuple[Any, Inputs]:
    return prepare(policy, args, accelerator)


def check_before_reward_stage(
    args: Any, reward_args: Any, accelerator: Accelerator, open_stream: Callable[..., Any]
) -> None:
    both.check_policy_stage(filled(policy.Args(), args), filled(reward.Args(), reward_args), accelerator)


def moved_from_run(run: Any, name: str) -> object:
    """The methods and attributes that `runs.Run` has handed on."""

    def log_episodes(step: int, queries: Any, rollout: Any, **numbers: Any) -> None:
        runs.log_episodes(run, step, data.Prompts(data.TextFormat(run.inputs.tokenizer)), queries, rollout, **numbers)

    def save_language_model(lm: Any, temperature: float = 1.0) -> None:
        runs.save_language_model(run, lm, run.inputs.tokenizer, temperature)

    def save_reward_model(transformer: Any, weight: Any, offset: float) -> None:
        runs.save_reward_model(run, transformer, run.inputs.tokenizer, weight, offset)

    moved: dict[str, Callable[[], object]] = {
        "log_episodes": lambda: log_episodes,
        "save_language_model": lambda: save_language_model,
        "save_reward_model": lambda: save_reward_model,
        "accumulate": lambda: partial(tensors.accumulate, run),
        "save_file": lambda: partial(tensors.save_file, run),
        "save_weights": lambda: partial(tensors.save_weights, run),
        "stop_before_step": lambda: lambda: run.signal.number and run.end_step(run.step - 1, {}),
        "ask_to_stop": lambda: run.signal.receive,
        "agreed_signal": lambda: run.signal.agreed,
        "stop_signal": lambda: run.signal.number,
        "stop_watching": lambda: run.stepping.close,
        "write_metrics": lambda: run.logs.add_metrics,
        "tracker": lambda: run.logs.tracker,
        "history": lambda: runs.read_metrics(run.dir),
    }
    if name not in moved:
        raise AttributeError(f"'Run' object has no attribute {name!r}")
    return moved[name]()


def marks_by_name(names: Iterable[str]) -> dict[str, list[object]]:
    """A dataclass that states nothing at its fields gets the marks of our options of the same names."""
    known: dict[str, list[object]] = {"port": [options.FREE]}
    for args in (reward.Args(), policy.Args()):
        known |= {name.split(".")[-1]: marks for name, marks in options.marks_of(args).items()}
    return {name: known.get(name.split(".")[-1], []) for name in names}
