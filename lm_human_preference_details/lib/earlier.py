"""All that serves only the runs and models of earlier releases: what their records lack, and what that means.

A stored run keeps the meaning that it began with. So a new option, a changed default or a new way to read text
needs a row in `CHANGES`, and the same command then continues an earlier run as it was.
"""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from lm_human_preference_details.lib.data.classifiers import reads_chats
from lm_human_preference_details.lib.data.formats import TextFormat
from lm_human_preference_details.lib.data.tokens import Tokenizer, marks_the_start
from lm_human_preference_details.lib.messages import flag, say
from lm_human_preference_details.lib.options import A, as_dict, changed, flatten

Entries = dict[str, Any]  # those of a stage's config.json, by their dotted names

# An entry that the full scripts record from that release on. Its absence dates a run more surely than the
# recorded version does, which is that of the last installation and not of the code.
SIGNS = {"1.1": "code.script", "1.4": "text_format.mends_spaces"}


@dataclass(frozen=True)
class Change:
    release: str  # the first that has it; if the entry is an option, a key of SIGNS
    entry: str
    then: Any  # what the entry's absence means; for an option, also its default before that release
    now: Any = None  # for an option: its default today, in `presets`
    presets: tuple[str, ...] = ("custom",)  # fine-tuning has no presets, and counts as custom


CHANGES = (
    Change("1.1", "task.chat_template", then="off", now="auto"),
    Change("1.1", "task.special_tokens", then=False, now=True),
    Change("1.1", "task.query_keep", then="start", now="end"),
    Change("1.1", "task.stop_at_eos", then=False, now=True),
    Change("1.1", "ppo.whiten_rewards", then=True, now=False),
    Change("1.1", "chat_template", then="off", now="auto"),  # fine-tuning has these three outside a task
    Change("1.1", "special_tokens", then=False, now=True),
    Change("1.1", "query_keep", then="start", now="end"),
    Change("1.1", "text_format.special_tokens", then=False),  # even a Llama-style tokenizer read texts apart
    Change("1.3", "ends_texts", then=False),  # fine-tuning put no end token after a plain text
    Change("1.3", "fingerprints.rewards.good_class", then="last"),  # of a classifier's classes
    Change("1.4", "labels.hold_out", then="last", now="by-prompt"),
    Change("1.4", "text_format.mends_spaces", then=False),  # a text had exactly the spaces of its file
    Change("1.4", "text_format.trims_first", then=False),  # a text was cut to length before its start was looked for
    Change("1.4", "counts_replies_only", then=False),  # DPO counted the user's later turns too
)


def completed(entries: Entries) -> Entries:
    """With what each missing entry means."""
    return {change.entry: change.then for change in CHANGES} | entries


def group(entries: Entries, name: str) -> dict[str, Any]:
    """One group of the completed entries, such as `task`, by their names within it."""
    prefix = f"{name}."
    return {entry.removeprefix(prefix): x for entry, x in completed(entries).items() if entry.startswith(prefix)}


def task_options(task: dict[str, Any]) -> dict[str, Any]:
    """A recorded task, in today's options. Release 1.4 wrote the penalty "lowest" as -1, with a further entry."""
    options = {name: value for name, value in task.items() if name != "lower_penalty"}
    if task.get("lower_penalty") and task.get("penalty_reward_value") is not None:
        options["penalty_reward_value"] = "lowest"
    return options


def is_from_full_script(entries: Entries) -> bool:
    """The small scripts record less in every release, and continue no run."""
    return "wandb_id" in entries


def with_first_defaults(args: A, own: Entries, stages: list[Entries]) -> A:
    """`args`, with the defaults under which these stages of its run began. `own` is the stage that is to go on."""
    given = flatten(as_dict(args))
    preset = given.get("preset", "custom")
    stages = [entries for entries in stages if is_from_full_script(entries)]
    kept = {}
    for change in CHANGES:
        is_default = change.entry in given and given[change.entry] == change.now and preset in change.presets
        if is_default and any(SIGNS[change.release] not in entries for entries in stages):
            kept[change.entry] = own.get(change.entry, change.then)
    if flags := [flag(option) for option, value in kept.items() if value != given[option]]:
        say(f"{given['run_dir']} was started by an earlier release, and keeps its defaults of {', '.join(flags)}.")
    return changed(args, kept)


def text_format(entries: Entries, path: Path) -> dict[str, Any]:
    """That of the stage whose config.json is at `path`. If it records no date, that is the file's."""
    form = {"date": str(date.fromtimestamp(path.stat().st_mtime))} | group(entries, "text_format")
    if not is_from_full_script(entries):  # no step was taken with our readers, so only its tokens must be kept
        return {name: form[name] for name in ("date", "special_tokens")}
    return form


def good_class(entries: Entries, classes: list[str]) -> str | None:
    """The class that a PPO run rewards. One that names none has "last" in the table."""
    return entries.get("rewards.good_class", classes[-1])


def reads_texts_apart(config: Any, own: Tokenizer) -> bool:
    """Whether this is a reward model of ours that never met a whole text as its `own` tokenizer gives it."""
    is_ours = hasattr(config, "score_offset")
    return is_ours and marks_the_start(own) and TextFormat(own, **getattr(config, "text_format", {})).is_original


def misreading_mark(config: Any, foreign: "Tokenizer | None") -> str:
    """For the fingerprint of a reward model with a `foreign` tokenizer, so that a run which misread it is refused."""
    if foreign and reads_chats(config, foreign):
        return " in its chat template"
    if foreign and reads_texts_apart(config, foreign):
        return " with texts apart"
    return ""
