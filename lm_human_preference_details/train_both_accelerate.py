"""Both stages of Ziegler et al. 2019 in one run folder: the reward model, then PPO against it.

    accelerate launch --num_processes 8 lm_human_preference_details/train_both_accelerate.py
    python lm_human_preference_details/train_both_accelerate.py --preset demo

The result is that of the two scripts run one after the other. Options that they share are given once;
the others as --reward.* and --policy.*.
"""

import gc
import io
import os
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from lm_human_preference_details import train_policy_accelerate as train_policy
from lm_human_preference_details import train_reward_accelerate as train_reward
from lm_human_preference_details.lib import checks, runs
from lm_human_preference_details.lib.inputs import checked_start, load_policy_texts
from lm_human_preference_details.lib.options import Free, changed


@dataclass
class RewardStage(train_reward.RewardArgs):
    """Options of train_reward_accelerate.py."""

    track: Free[bool] = False
    """log this stage to Weights & Biases"""
    exp_name: Free[str | None] = None
    """this stage's name in W&B; None: --exp-name"""


@dataclass
class PolicyStage(train_policy.PolicyArgs):
    """Options of train_policy_accelerate.py."""

    track: Free[bool] = False
    """log this stage to Weights & Biases"""
    exp_name: Free[str | None] = None
    """this stage's name in W&B; None: --exp-name"""


@dataclass
class Args(train_policy.CommonArgs):
    """Train a reward model, then fine-tune a language model against it."""

    reward: RewardStage = field(default_factory=RewardStage)
    policy: PolicyStage = field(default_factory=PolicyStage)

    def further_defaults(self) -> "Args":
        return changed(self, {"policy.ppo.num_shards": train_policy.default_shards(self.policy.ppo, self.run_dir)})


def options(source: object, group: Any) -> dict[str, Any]:
    """The values that `source` has for the fields of the dataclass `group`."""
    return {option.name: getattr(source, option.name) for option in fields(group)}


def preset_args(preset: Any = "sentiment") -> Args:
    reward, policy = train_reward.preset_args(preset), train_policy.preset_args(preset)
    return Args(
        **options(policy, train_policy.CommonArgs),
        reward=RewardStage(**options(reward, RewardStage)),
        policy=PolicyStage(**options(policy, PolicyStage)),
    )


def stage_args(args: Args, stage: RewardStage | PolicyStage) -> dict[str, Any]:
    either = {"track": stage.track or args.track, "exp_name": stage.exp_name or args.exp_name}
    return options(args, train_policy.CommonArgs) | options(stage, stage) | either


def check_copies() -> None:
    """A copy of this script still imports the installed trainers."""
    for trainer in (Path(train_reward.__file__), Path(train_policy.__file__)):
        copy = Path(__file__).with_name(trainer.name)
        if copy.exists() and copy.read_bytes() != trainer.read_bytes():
            raise checks.UserError(
                f"{copy} differs from {trainer}, which is the one that this script would run. "
                "Run your two trainers one after the other, with the same --run-dir."
            )


def check_policy_stage(args: train_policy.Args, reward_args: train_reward.Args, accelerator: Accelerator) -> None:
    """Try the second stage's options and texts now: a mistake must not wait for the first."""
    queries = reward_args.label_dataset if args.task.query_dataset is None else args.task.query_dataset
    with redirect_stdout(io.StringIO()):
        args = checked_start(args, "policy", train_policy.preset_args)
        checks.check_policy_settings(args, accelerator.num_processes)
        untried = None if reward_args.normalizes else queries  # or the first stage reads them
        texts = load_policy_texts(args, untried, args.rename_fields, {})
        for source in filter(None, (texts.queries, texts.held_out, texts.previews)):
            train_policy.QueryStream(source, args.task, accelerator.device)


def train(args: Args) -> Path:
    """Train whatever is not yet finished, and return the policy's folder."""
    accelerator = runs.connect()
    args = replace(args, run_dir=runs.new_run_dir(args))
    reward_args = train_reward.Args(**stage_args(args, args.reward))
    policy_args = train_policy.Args(**stage_args(args, args.policy))
    if args.policy.rewards.trained_model or args.policy.rewards.function or args.policy.rewards.good_class:
        raise checks.UserError("this script trains its own reward model. For another, run train_policy_accelerate.py.")
    if reward_args.track and policy_args.track and os.getenv("WANDB_SWEEP_ID"):
        raise checks.UserError("a trial of a W&B sweep is one run. Track only one stage, as with --policy.track.")
    check_copies()
    if args.task.query_dataset is None and not isinstance(labels := args.reward.label_dataset, str | None):
        policy_args.task = replace(args.task, query_dataset=labels)  # labels from Python have no path

    with checks.flags_of("policy", train_policy.PolicyArgs):
        check_policy_stage(policy_args, reward_args, accelerator)
    with checks.flags_of("reward", train_reward.RewardArgs):
        reward_model = train_reward.train(reward_args)
    gc.collect()  # the first stage's models make room for the second's
    with checks.flags_of("policy", train_policy.PolicyArgs):
        return train_policy.train(changed(policy_args, {"rewards.trained_model": str(reward_model)}))


if __name__ == "__main__":
    runs.main(train, preset_args)
