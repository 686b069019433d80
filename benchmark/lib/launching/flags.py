"""The trainers' flags, as train_both takes them. A flag is read once, and then goes by the option that it sets."""

from dataclasses import dataclass
from pathlib import Path

from lib.launching.contents import INPUTS
from lm_human_preference_details.lib.data.sources import PACKAGE, bundled
from lm_human_preference_details.lib.messages import UserError
from lm_human_preference_details.lib.runs.launch import PRESETS
from lm_human_preference_details.lib.runs.port import flags_in


@dataclass
class Flag:
    words: list[str]  # as they were typed, such as ["--policy.ppo.lr", "1e-4"]
    is_typed: bool = True  # by the user, and not taken from a task's flags.txt

    @property
    def name(self) -> str:
        return self.words[0].partition("=")[0]

    @property
    def value(self) -> str:
        """That of a flag which takes one."""
        return self.words[-1].removeprefix(f"{self.name}=")

    @property
    def option_names(self) -> list[str]:
        """The names that its option may have: --task.no-shuffle sets task.shuffle, unless there is task.no_shuffle."""
        option = self.name.removeprefix("--").replace("-", "_")
        group, dot, leaf = option.rpartition(".")
        return [option, group + dot + leaf.removeprefix("no_")]

    @property
    def is_for_reward_stage(self) -> bool:
        return self.name.startswith("--reward.")

    def sets(self, *options: str) -> bool:
        return any(option in options for option in self.option_names)


def split_command(argv: list[str]) -> tuple[list[str], list[str]]:
    """The command's own words, and those after a lone -- for the trainers."""
    split = argv.index("--") if "--" in argv else len(argv)
    return argv[:split], argv[split + 1 :]


def read_flags(words: list[str]) -> list[Flag]:
    if words and not words[0].startswith("--"):
        raise UserError("the trainers' flags must begin with the name of one, such as --preset.")
    return [Flag(group) for group in flags_in(words)]


def refuse_flags(flags: list[Flag], options: list[str], advice: str) -> None:
    """For the options that a command sets by itself."""
    for flag in flags:
        if flag.sets(*options):
            raise UserError(f"{flag.name} cannot be given there. {advice}")


def preset_in(flags: list[Flag]) -> str:
    presets = [flag.value for flag in flags if flag.sets("preset")]
    preset = presets[-1] if presets else PRESETS[0]
    if preset not in PRESETS:
        raise UserError(f"there is no preset {preset}. There are {', '.join(PRESETS)}.")
    return preset


def small_preset(preset: str, package: str) -> list[Flag]:
    """The small scripts have no presets. These flags stand for one."""
    if preset in ("mini", "demo"):
        words = Path(package, PACKAGE.name, preset, "flags.txt").read_text().split()
    elif preset == "descriptiveness":
        words = ["--reward.label-dataset", "descriptiveness/offline_5k.json"]
    elif preset == "sentiment":
        words = []
    else:
        raise UserError(
            f"the small scripts have no preset {preset}. To try an edit under it, carry the edit to the full "
            "scripts, and give it as --variants. docs/scaling.md shows how."
        )
    return [Flag(flag.words, is_typed=False) for flag in read_flags(words)]


def with_bundled_path(flag: Flag, package: str) -> Flag:
    """A copy of a small script has no mini/ or demo/ beside it, so it gets their files by their whole paths."""
    if not flag.sets(*INPUTS) or bundled(flag.value) == flag.value:
        return flag
    path = Path(package, PACKAGE.name, flag.value)
    return Flag([flag.name, str(path)], flag.is_typed)
