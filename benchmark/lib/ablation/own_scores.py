"""Score episodes by a user's train_policy.py, in a process of its own. measure.py starts it.

python own_scores.py SCRIPT EPISODES SCORES    # The script's flags are a JSON list on standard input.
"""

import importlib
import json
import sys
from pathlib import Path

import torch
import tyro
from accelerate import PartialState
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer


def main(file: str, episodes_file: str, scores_file: str) -> None:
    sys.path.insert(0, str(Path(file).parent))
    script = importlib.import_module(Path(file).stem)
    args = tyro.cli(script.Args, args=json.load(sys.stdin))
    tokenizer = AutoTokenizer.from_pretrained(script.locate(args.base_model), trust_remote_code=False)
    args.task.truncate_token = script.token_id(tokenizer, args.task.truncate_token)
    reward_model = script.load_reward_model(args, tokenizer)

    episodes = load_file(episodes_file, device=str(PartialState().device))  # (policies, B, tokens)
    scores = []
    for queries, responses in zip(episodes["queries"], episodes["responses"], strict=True):
        scores.append(script.score_responses(reward_model, queries, responses, args)[0])
    save_file({"scores": torch.stack(scores).cpu()}, scores_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
