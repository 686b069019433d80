"""Write the three small scripts with the heart of the algorithm left for you to fill in.

    python benchmark/exercises.py my_rlhf --core    # five functions; without --core, all thirteen
    python benchmark/check.py my_rlhf/train_reward.py

docs/exercises.md has the way through them.
"""

import ast
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

import tyro
from lib.grading.hints import CORE, HINTS, PASSAGES, number_of

import lm_human_preference_details
from lm_human_preference_details.lib.messages import UserError, plain_errors

PACKAGE = Path(lm_human_preference_details.__file__).parent
TRAINERS = ("train_reward.py", "train_policy.py")
SCRIPTS = (*TRAINERS, "train_both.py")
TASKS = ("demo", "mini")  # the scripts find these folders beside themselves


@dataclass
class Args:
    """Write the exercises."""

    folder: tyro.conf.Positional[Path]
    core: bool = False
    """leave out only the five functions of the core track, from the preference loss to PPO's"""


def functions_of(source: str) -> dict[str, ast.FunctionDef]:
    found: dict[str, ast.FunctionDef] = {}
    for node in ast.parse(source).body:
        prefix, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        found |= {prefix + each.name: each for each in members if isinstance(each, ast.FunctionDef)}
    return found


def blanked(source: str, names: list[str]) -> str:
    """Each exercise keeps its signature and docstring; a hint takes the place of its body."""
    lines = source.splitlines()
    for name, function in reversed(functions_of(source).items()):
        if name in names:
            docstring = function.body[0]
            indent = " " * docstring.col_offset
            text = f"Exercise {number_of(name)}. {HINTS[name]} See {PASSAGES[name]} in docs/details.md."
            hint = textwrap.wrap(" ".join(text.split()), 98 - len(indent))
            gap = [*(f"{indent}# {line}" for line in hint), f"{indent}raise NotImplementedError"]
            lines[docstring.end_lineno : function.end_lineno] = gap
    return "\n".join(lines) + "\n"


def main(args: Args) -> None:
    if existing := [path for name in SCRIPTS + TASKS if (path := args.folder / name).exists()]:
        raise UserError(f"{existing[0]} exists already, and nothing is overwritten. Give another folder.")
    names = CORE if args.core else list(HINTS)
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        for name in SCRIPTS:
            (args.folder / name).write_text(blanked((PACKAGE / name).read_text(), names))
        for name in TASKS:
            shutil.copytree(PACKAGE / name, args.folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    except OSError as error:
        raise UserError(f"could not write to {args.folder} ({error}).") from None
    print(f"Wrote {len(names)} exercises. These commands grade them:")
    for name in TRAINERS:
        print(f"    python benchmark/check.py {args.folder / name}")


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
