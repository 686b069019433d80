"""What ablate.py launches for an arm: each of its seeds in turn, with whichever copy of the package is on the path."""

import gc
import json
import sys
from dataclasses import replace

import torch

from lm_human_preference_details import runs
from lm_human_preference_details import train_both_accelerate as both


def train_seeds(args: both.Args) -> None:
    for seed, run_dir, reward_model in JOBS:
        torch.manual_seed(seed)  # our code draws nothing from it, but a mistake such as dropout does
        args = replace(args, seed=seed, run_dir=run_dir)
        if reward_model:
            policy = both.train_policy.Args(**both.stage_args(args, args.policy))
            both.train_policy.train(replace(policy, rewards=replace(policy.rewards, trained_model=reward_model)))
        else:
            both.train(args)
        gc.collect()


if __name__ == "__main__":
    JOBS = json.loads(sys.argv.pop(1))
    runs.main(train_seeds, both.preset_args)
