"""Put flags to an arm's own scripts, and learn what they make of them. Nothing is trained.

plans.py runs this file as a process, so that each arm imports its own snapshot and its own helpers. The request is
JSON on standard input, and the answer is JSON in the file that the one argument names. If the arm cannot run, the
process ends with the reason.

Options go by their names in train_both: the reward trainer's `lr` is `reward.lr`, and `task.temperature` is both
trainers'. Our package is imported only where it is needed, as that takes seconds.
"""

import importlib
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

import tyro

from lm_human_preference_details.lib.messages import UserError, plain_errors
from lm_human_preference_details.lib.options import flatten

SHARED_BY_SMALL_SCRIPTS = {"base_model", "run_dir", "seed", "track", "task"}


def ours(module: str) -> Any:
    return importlib.import_module(f"lm_human_preference_details.{module}")


def import_copy(file: Path) -> Any:
    sys.path.insert(0, str(file.parent))  # as `python FILE` does
    loader = SourceFileLoader(f"copy_of_{file.stem.replace('.', '_')}", str(file))
    spec: Any = spec_from_loader(loader.name, loader)
    script = module_from_spec(spec)
    sys.modules[loader.name] = script
    try:
        loader.exec_module(script)
    except (Exception, SystemExit) as error:
        raise UserError(f"{file.name} does not run:\n{''.join(traceback.format_exception(error, limit=-1))}") from None
    if not hasattr(script, "Args") or not hasattr(script, "train"):
        raise UserError(f"{file.name} is no trainer: it needs `Args` and `train`.")
    return script


def options_of(args: Any, stage: str, shared: set[str]) -> dict[str, Any]:
    options = {}
    for name, value in flatten(asdict(args)).items():
        is_shared = name.partition(".")[0] in shared
        options[name if is_shared else f"{stage}.{name}"] = value
    return options


def flags_for(options: Any, flags: list[dict]) -> list[dict]:
    """Those flags that set one of these options."""
    return [flag for flag in flags if any(name in options for name in flag["option_names"])]


def stage_words(flags: list[dict]) -> list[str]:
    """The flags as a single trainer takes them: --reward.lr is its --lr."""
    words = []
    for flag in flags:
        name, *values = flag["words"]
        words += [re.sub(r"^--(reward|policy|dpo)\.", "--", name), *values]
    return words


@contextmanager
def unless_changed() -> Iterator[None]:
    """Around calls of a trainer's own checks and loaders. A user may have changed those, and its run will then tell."""
    try:
        yield
    except UserError:
        raise
    except Exception:
        pass


# ---- The small scripts, where a user's copy may take the place of either ----


def small_scripts(copies: list[str]) -> dict[str, Any]:
    found = {}
    for file in map(Path, copies):
        script = import_copy(file)
        options = flatten(asdict(script.Args()))
        is_policy = "rewards.trained_model" in options
        if hasattr(script, "preset_args") or not (is_policy or "label_dataset" in options):
            raise UserError(f"{file.name} is no copy of train_reward.py or train_policy.py.")
        stage = "policy" if is_policy else "reward"
        if stage in found:
            raise UserError(f"both of its files are copies of train_{stage}.py.")
        found[stage] = script
    return {stage: found.get(stage) or ours(f"train_{stage}") for stage in ("reward", "policy")}


def ask_small(request: dict) -> dict:
    scripts = small_scripts(request["copies"])
    answer: dict = {"commands": {}, "options": {}, "defaults": {}, "accepted": []}
    parsed = {}
    for stage, script in scripts.items():
        defaults = options_of(script.Args(), stage, SHARED_BY_SMALL_SCRIPTS)
        flags = flags_for(defaults, request["flags"])
        words = stage_words(flags)
        parsed[stage] = tyro.cli(script.Args, args=[*words, f"--run-dir={request['scratch']}"])
        answer["commands"][stage] = [script.__file__, *words]
        answer["options"][stage] = options_of(parsed[stage], stage, SHARED_BY_SMALL_SCRIPTS)
        answer["defaults"][stage] = defaults
        answer["accepted"] += flags
    if answer["options"]["policy"]["policy.rewards.trained_model"]:
        del parsed["reward"]
    for stage, args in parsed.items():
        with unless_changed():
            scripts[stage].check_args(args, request["processes"])
        if request["reads_data"]:
            with unless_changed():
                read_small_inputs(scripts[stage], stage, args)
    return answer


def read_small_inputs(script: Any, stage: str, args: Any) -> None:
    path = script.locate(args.base_model)
    with script.failing_with(f"could not load the model {args.base_model}"):
        config = script.hf.AutoConfig.from_pretrained(path, trust_remote_code=False)
    tokenizer = script.load_tokenizer(args.base_model, args.task, config.max_position_embeddings)
    script.token_id(tokenizer, args.task.truncate_token)
    if stage == "reward":
        script.load_labels(args, tokenizer)
    elif args.rewards.trained_model:
        script.load_reward_model(args, tokenizer)
    script.query_stream(args.task, tokenizer)


# ---- The full scripts, which a diff may have changed, and DPO ----


def ask_full(request: dict) -> dict:
    both = ours("train_both_accelerate")
    known = flatten(asdict(both.Args()))
    flags = [flag for flag in request["flags"] if flags_for(known, [flag]) or is_of_the_port(flag)]
    words = [word for flag in flags for word in flag["words"]]
    os.environ["WORLD_SIZE"] = str(request["processes"])  # Some of the port's sizes are for each process.
    args = both.runs.parse_args(both.preset_args, [*words, f"--run-dir={request['scratch']}"])
    del os.environ["WORLD_SIZE"]

    answer: dict = {"commands": {"both": [both.__file__, *words]}, "options": {}, "defaults": {}, "accepted": flags}
    shared = {option.name for option in fields(both.train_policy.CommonArgs)}
    parsed = {}
    for stage, script in {"reward": both.train_reward, "policy": both.train_policy}.items():
        parsed[stage] = script.Args(**both.stage_args(args, getattr(args, stage)))
        answer["options"][stage] = options_of(parsed[stage], stage, shared)
        answer["defaults"][stage] = options_of(script.Args(), stage, shared)
    for_ppo = [flag for flag in flags if not flag["option_names"][0].startswith("reward.")]
    answer["commands"]["policy"] = [both.train_policy.__file__, *stage_words(for_ppo)]
    with unless_changed():
        try_full(both, parsed["reward"], parsed["policy"], request)
    return answer


def is_of_the_port(flag: dict) -> bool:
    return ours("lib.runs.port").translate(flag["words"]) != (flag["words"], {})


def try_full(both: Any, reward_args: Any, policy_args: Any, request: dict) -> None:
    checks = both.checks
    rewards = policy_args.rewards
    if rewards.function or (rewards.good_class and not rewards.trained_model):
        raise UserError("these runs use a reward model. For another reward, run train_policy_accelerate.py.")
    with checks.flags_of("policy", both.PolicyStage):
        checks.check_policy_settings(policy_args, request["processes"])
        if request["reads_data"] and rewards.trained_model:
            both.train_policy.load_policy_inputs(policy_args, both.train_policy.preset_args, both.runs.connect())
        elif request["reads_data"]:
            both.check_policy_stage(policy_args, reward_args, both.runs.connect())
    if rewards.trained_model:
        return
    with checks.flags_of("reward", both.RewardStage):
        checks.check_reward_settings(reward_args, request["processes"])
        if request["reads_data"]:
            trainer = both.train_reward
            trainer.load_reward_inputs(reward_args, trainer.preset_args, trainer.split_labels, both.runs.connect())


def ask_dpo(request: dict) -> dict:
    """Its labels' options are the reward stage's, and its learning rate and beta are its own."""
    dpo = ours("extras.train_dpo_accelerate")
    shared = {option.name for option in fields(dpo.reward.CommonArgs)}

    def named(args: Any) -> dict[str, Any]:
        options = options_of(args, "reward", shared)
        for name in ("lr", "beta", "epochs"):
            options[f"dpo.{name}"] = options.pop(f"reward.{name}")
        return options

    flags = flags_for(named(dpo.Args()), request["flags"])
    words = stage_words(flags)
    args = dpo.runs.parse_args(dpo.preset_args, [*words, f"--run-dir={request['scratch']}"])
    dpo.load_inputs(args, dpo.runs.connect())
    return {
        "commands": {"dpo": [dpo.__file__, *words]},
        "options": {"dpo": named(args)},
        "defaults": {},
        "accepted": flags,
    }


def main() -> None:
    request = json.load(sys.stdin)
    ask = {"small": ask_small, "full": ask_full, "dpo": ask_dpo}[request["tier"]]
    answer = json.dumps(ask(request), default=str)
    Path(sys.argv[1]).write_text(answer)


if __name__ == "__main__":
    with plain_errors():
        main()
