# /// script
# requires-python = ">=3.11"
# dependencies = ["accelerate>=1.10", "datasets", "numpy", "torch>=2.6", "transformers>=5.24.1,<6", "tyro", "wandb"]
# ///
"""Both stages of Ziegler et al. 2019 in one run folder: train_reward.py, then train_policy.py.

    accelerate launch --num_processes 8 train_both.py --track

That is the paper's sentiment task. Options of both stages are given once, the others as --reward.* and --policy.*.
For resuming, presets, chat templates, LoRA and other file layouts, give the same flags to train_both_accelerate.py.
"""

from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import tyro
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

if __package__:
    from . import train_policy, train_reward
else:  # run as a file, wherever the three have been copied to
    import train_policy, train_reward  # type: ignore[no-redef]  # noqa: E401, I001

SHARED = ("base_model", "run_dir", "seed", "track", "task")


def own_options(stage: Any) -> Any:
    """A stage's Args, in which the shared options have no flag."""
    hidden = [(name, Annotated[Any, tyro.conf.Suppress], None) for name in SHARED]
    return make_dataclass("Args", hidden, bases=(stage.Args,), namespace={"__module__": stage.__name__})


@dataclass
class Args:
    base_model: str = "openai-community/gpt2"  # a hub id or a folder
    run_dir: str | None = None  # where results go; None: a new folder under runs/
    seed: int = 1
    track: bool = False  # log to Weights & Biases
    task: train_policy.Task = field(default_factory=train_policy.Task)
    reward: Any = field(default_factory=own_options(train_reward))
    policy: Any = field(default_factory=own_options(train_policy))


def train(args: Args) -> Path:
    accelerator = Accelerator(mixed_precision="no", cpu=not torch.accelerator.is_available())
    (run_dir,) = broadcast_object_list([args.run_dir or train_reward.Args().run_dir])  # one name for all processes
    shared = {name: getattr(args, name) for name in SHARED} | {"run_dir": run_dir}
    policy_args = train_policy.Args(**vars(args.policy) | shared)
    train_policy.check_args(policy_args, accelerator.num_processes)  # a mistake must not wait for the first stage
    train_policy.require(not policy_args.rewards.trained_model, "for another reward model, run train_policy.py.")
    train_reward.train(train_reward.Args(**vars(args.reward) | shared))
    accelerator.wait_for_everyone()  # until the reward model has been saved
    return train_policy.train(policy_args)


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
