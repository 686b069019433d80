"""An arm's plan: its code, the commands that train it, and every option as its own scripts have read it."""

import json
import re
import secrets
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from lib import markdown
from lib.launching.contents import INPUTS, Repository, content_of, content_of_download, find_local, find_repository
from lib.launching.flags import Flag, with_bundled_path
from lib.launching.snapshots import Code
from lm_human_preference_details import train_both
from lm_human_preference_details import train_both_accelerate as both
from lm_human_preference_details.lib.data.sources import PACKAGE
from lm_human_preference_details.lib.inputs.start import PAPER_PENALTY
from lm_human_preference_details.lib.messages import UserError, flag
from lm_human_preference_details.lib.options import flatten
from lm_human_preference_details.lib.runs.privacy import public_url

Tier = Literal["small", "full", "dpo"]
Options = dict[str, Any]  # by their names in train_both, such as "policy.ppo.lr"
ASK = Path(__file__).with_name("ask.py")
TRAINED_MODEL = "policy.rewards.trained_model"


@dataclass
class Plan:
    name: str
    tier: Tier
    code: Code
    commands: dict[str, list[str]]  # a script and its flags, for each stage or for "both"
    options: dict[str, Options]  # for each stage that is trained
    accepted: list[Flag]  # the flags that its scripts have an option for
    inputs: dict[str, str] = field(default_factory=dict)  # the content of its data and models, by their options
    files: dict[Path, str] = field(default_factory=dict)  # the same for those on this machine, by their paths
    commits: dict[Repository, str | None] = field(default_factory=dict)  # and for those on the hub
    labels: str | None = None  # the content of its task's labels, if they are on this machine
    shares_reward_model: bool = False  # its PPO uses the base's

    @property
    def all_options(self) -> Options:
        return {name: value for options in self.options.values() for name, value in options.items()}

    def leave_out_reward_stage(self) -> None:
        self.commands = {"policy": self.commands["policy"]}
        self.options = {"policy": self.options["policy"]}


@dataclass
class Request:
    """What the user has asked of one arm."""

    name: str
    tier: Tier
    code: Code
    shared_flags: list[Flag]  # those for all arms, of which a copy's own option concerns only that copy
    own_flags: list[Flag] = field(default_factory=list)


def make_plan(request: Request, processes: int, reads_data: bool = True) -> Plan:
    """Refuse an arm that cannot run. Without `reads_data`, only its options are tried, and nothing is downloaded."""
    flags = request.shared_flags + request.own_flags
    if request.tier == "small":
        flags = [with_bundled_path(each, request.code.package) for each in flags]
    answer = ask(request, flags, processes, reads_data)
    accepted_words = [each["words"] for each in answer["accepted"]]
    accepted = [each for each in flags if each.words in accepted_words]
    plan = Plan(request.name, request.tier, request.code, answer["commands"], answer["options"], accepted)
    for options in plan.options.values():
        options.pop("run_dir", None)  # These two are each run's own.
        options.pop("seed", None)
    if labels := find_local(str(plan.all_options["reward.label_dataset"]), input_folders(plan)):
        plan.labels = content_of(labels)

    if plan.all_options.get(TRAINED_MODEL):
        plan.accepted = [each for each in accepted if not each.is_for_reward_stage]
        check_reward_stage_is_unchanged(plan)
        plan.leave_out_reward_stage()
    check_accepted(plan, request.own_flags)
    check_defaults(plan, answer["defaults"], request.own_flags)
    note_inputs(plan, reads_data)
    return plan


def ask(request: Request, flags: list[Flag], processes: int, reads_data: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        question = {
            "tier": request.tier,
            "copies": request.code.copies,
            "flags": [{"words": each.words, "option_names": each.option_names} for each in flags],
            "processes": processes,
            "reads_data": reads_data,
            "scratch": scratch,
        }
        answer = Path(scratch, "answer.json")
        done = subprocess.run(
            [sys.executable, "-P", ASK, answer],  # -P keeps the files beside ask.py from hiding a user's modules
            input=json.dumps(question),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=request.code.environment() | {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONIOENCODING": "utf-8"},
        )
        if not answer.exists():
            reason = re.split("^Error: ", done.stderr, flags=re.M)[-1].strip()
            raise UserError(f"{request.name} cannot run: {without_signatures(reason)}")
        return json.loads(answer.read_text())


def without_signatures(text: str) -> str:
    return re.sub(r"https?://[^\s'\"]+", lambda url: public_url(url[0]), text)


def is_accepted(given: Flag, plan: Plan) -> bool:
    return any(given.name == each.name for each in plan.accepted)


def check_accepted(plan: Plan, flags: list[Flag]) -> None:
    """Each of these flags must reach the plan's runs."""
    for each in flags:
        if is_accepted(each, plan):
            continue
        if each.is_for_reward_stage and plan.all_options.get(TRAINED_MODEL):
            raise UserError(f"{each.name} would have no effect, as {plan.name} is given a trained reward model.")
        advice = (
            f"To set an option of your own, name its script too: --flag-arms 'NAME=mine.py {each.name} VALUE'."
            if each.is_typed
            else "A copy must take the task's flags."
        )
        raise UserError(f"the scripts of {plan.name} have no option {each.name}. {advice}")


def check_reward_stage_is_unchanged(plan: Plan) -> None:
    """For a plan that is given a trained reward model."""
    script = plan.commands.get("reward", [""])[0]
    if script in plan.code.copies:
        raise UserError(f"{Path(script).name} would not run, as {plan.name} is given a trained reward model.")


def usual_defaults(tier: Tier) -> Options:
    """The full scripts supply the values for both tiers, as the "copy" may be our own small script, edited in place."""
    full = flatten(asdict(both.Args()))
    if tier == "small":
        full["reward.labels.num_train"] = full["reward.labels.max_train"]
        full["task.penalty_reward_value"] = PAPER_PENALTY
        names = flatten(asdict(train_both.Args()))
        full = {name: value for name, value in full.items() if name in names}
    return json.loads(json.dumps(full))  # as an answer of ask.py has them


def check_defaults(plan: Plan, defaults: dict[str, Options], own_flags: list[Flag]) -> None:
    """An edit of a default must not be undone by the task's flags, and then pass for harmless."""
    usual = usual_defaults(plan.tier)
    for stage, options in plan.options.items():
        for name, value in options.items():
            default = defaults.get(stage, {}).get(name, value)
            is_edited = name in usual and default != usual[name]
            is_the_arm_s_own = any(each.sets(name) for each in own_flags)
            if is_edited and value != default and not is_the_arm_s_own and "micro_batch" not in name:
                raise UserError(
                    f"{plan.name} changes the default of {flag(name)} to {shown(default)}, but the task sets it to "
                    f"{shown(value)}, so that would not be tried. Undo the edit, and try it as a flag: "
                    f"ablate.py --flag-arms 'mine={flag(name)} {shown(default)}' -- --preset mini"
                )


def input_folders(plan: Plan) -> list[Path]:
    """Beside its scripts, and among the bundled tasks."""
    folders = [Path(script).parent for script, *_ in plan.commands.values()]
    return [*folders, Path(plan.code.package, PACKAGE.name)]


def note_inputs(plan: Plan, may_download: bool) -> None:
    for stage, options in plan.options.items():
        for option in INPUTS:
            name = options.get(option)
            if not name or not isinstance(name, str):
                continue
            key = f"{stage}: {option}"
            if path := find_local(name, input_folders(plan)):
                plan.files[path] = plan.files.get(path) or content_of(path)
                plan.inputs[key] = plan.files[path]
            elif not may_download:
                continue
            elif repository := find_repository(option, name):
                commit = plan.commits.get(repository) or repository.newest_commit()
                plan.commits[repository] = commit
                plan.inputs[key] = (
                    f"{name} at {commit or secrets.token_hex()}"  # When in doubt, no earlier run matches.
                )
            else:
                plan.inputs[key] = content_of_download(name)


def shown(value: Any) -> str:
    """An option's value for a message, with no signature of a URL, and with a bundled file's short name."""
    text = without_signatures(str(value))
    return text.replace("\\", "/").rpartition(f"/{PACKAGE.name}/")[2] if PACKAGE.name in text else text


def differences(plan: Plan, base: Plan) -> list[str]:
    """The plan's options that are not the base's, as flags."""
    base_options = base.all_options
    found = {}
    for options in plan.options.values():
        for name, value in options.items():
            is_new = name not in base_options and (plan.tier != "dpo" or name.startswith("dpo."))
            if is_new or shown(value) != shown(base_options.get(name, value)):
                found[name] = f"{flag(name)} {shown(value)}"
    return list(found.values())


def reward_model_of(plan: Plan) -> str:
    if plan.shares_reward_model:
        return "the control's"
    if given := plan.all_options.get(TRAINED_MODEL):
        return shown(given)
    return "its own" if "reward" in plan.options else "none"


def table_of(plans: list[Plan], base: Plan, scripts: dict[str, str], control_name: str = "") -> str:
    """`scripts` names the code of each arm that does not run ours unchanged."""
    rows = []
    for plan in plans:
        script = scripts.get(plan.name, f"our {plan.tier.replace('dpo', 'DPO')} scripts")
        copies = [Path(copy).name for copy in plan.code.copies]
        if copies and Path(script).is_dir():
            script += f" ({' and '.join(copies)})"
        name = f"{control_name} (the control)" if control_name and plan is base else plan.name
        rows.append([name, script, " ".join(differences(plan, base)), reward_model_of(plan)])
    return markdown(["Arm", "Script", "Options that differ", "Reward model"], rows)
