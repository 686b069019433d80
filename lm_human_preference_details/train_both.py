# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "accelerate>=1.10", "datasets", "numpy", "torch>=2.6", "tqdm", "transformers>=5.24.1,<6",
#     "tyro", "wandb>=0.32",
# ]
# ///
"""Both stages of Ziegler et al. 2019 in one run folder: train_reward.py, then train_policy.py.

    python train_both.py $(cat mini/flags.txt)                  # a miniature, in under a minute
    accelerate launch --num_processes 8 train_both.py --track   # the paper's sentiment task

Options that both stages have are given once, and the others as --reward.* and --policy.*.
train_both_accelerate.py takes the same flags. It adds resuming, chat models and LoRA.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro
from accelerate.utils import broadcast_object_list

if __package__:
    from . import train_policy, train_reward
else:  # This script was run as a file, and the other two lie beside it.
    import train_policy  # type: ignore[no-redef]
    import train_reward  # type: ignore[no-redef]


@dataclass
class RewardStage:
    """These are the options of train_reward.py, which explains them."""

    label_dataset: str = train_reward.Args.label_dataset
    labels: train_reward.Labels = field(default_factory=train_reward.Labels)
    batch_size: int = train_reward.Args.batch_size
    micro_batch_size: int = train_reward.Args.micro_batch_size
    lr: float = train_reward.Args.lr
    normalize_samples: int = train_reward.Args.normalize_samples
    rollout_batch_size: int = train_reward.Args.rollout_batch_size


@dataclass
class PolicyStage:
    """These are the options of train_policy.py."""

    rewards: train_policy.Rewards = field(default_factory=train_policy.Rewards)
    ppo: train_policy.PPO = field(default_factory=train_policy.PPO)
    snapshot_interval: int | None = train_policy.Args.snapshot_interval


@dataclass
class Args:
    base_model: str = "openai-community/gpt2"  # This is a Hugging Face id, or a folder.
    run_dir: str | None = None  # The results go into this folder. None makes a new one in runs/.
    seed: int = 1
    track: bool = False  # Log to Weights & Biases.
    task: train_policy.Task = field(default_factory=train_policy.Task)
    reward: RewardStage = field(default_factory=RewardStage)
    policy: PolicyStage = field(default_factory=PolicyStage)


def train(args: Args) -> Path:
    accelerator = train_policy.connect(args.track)
    run_dir = args.run_dir or train_policy.new_run_dir()
    run_dir = broadcast_object_list([run_dir])[0]  # All processes take the first one's name.
    shared: dict[str, Any] = {
        "base_model": args.base_model,
        "run_dir": run_dir,
        "seed": args.seed,
        "track": args.track,
        "task": args.task,
    }
    reward_args = train_reward.Args(**shared, **vars(args.reward))
    policy_args = train_policy.Args(**shared, **vars(args.policy))

    # A mistake in the second stage's options must not wait for the first stage to finish.
    reward_model = Path(run_dir, "reward", "model").expanduser()
    train_policy.require(
        not reward_model.exists(),
        f"{run_dir} holds a run already. Give another --run-dir. To keep its reward model, "
        f"run train_policy.py with --rewards.trained-model {reward_model}",
    )
    train_policy.require(
        policy_args.rewards.trained_model is None,
        "this script trains its own reward model. To use another, run train_policy.py.",
    )
    train_policy.require(
        not (args.track and (os.getenv("WANDB_SWEEP_ID") or os.getenv("WANDB_RUN_ID"))),
        "a W&B sweep or WANDB_RUN_ID allows one run, and the two stages need two. Track one script.",
    )
    train_policy.check_args(policy_args, accelerator.num_processes)

    train_reward.train(reward_args)
    accelerator.wait_for_everyone()  # The first process may still be saving the reward model.
    return train_policy.train(policy_args)


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
