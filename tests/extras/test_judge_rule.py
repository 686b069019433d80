"""judge.py scores a response as PPO would have read it, on whatever scale the user's function has."""

import json
from pathlib import Path

import pytest
from toys import read_jsonl

from lm_human_preference_details.extras import judge, sample
from lm_human_preference_details.lib import runs


def brevity(queries, responses):
    return [-len(response) / 10 for response in responses]


def brevity_plus_ten(queries, responses):
    return [10 + reward for reward in brevity(queries, responses)]


def judged(function):
    name = function.__name__
    rewards = judge.Rewards(f"test_judge_rule:{name}")
    judge.main(judge.Args("samples.jsonl", json=f"{name}.json", output=f"{name}.jsonl", rewards=rewards))
    return json.loads(Path(f"{name}.json").read_text()), [label["best"] for label in read_jsonl(f"{name}.jsonl")]


def test_a_response_is_cut_as_in_ppo_and_a_constant_changes_no_comparison(toy, capsys):
    model = toy.train("policy", "run", task__response_length=24, ppo__total_episodes=32)
    flags = [f"--base-model={model}", f"--task.query-dataset={toy.queries}", "--num-queries=40", "--num-samples=2"]
    sample.main(runs.parse_args(sample.preset_args, [*flags, "--output=samples.jsonl"]))
    texts = [record[f"sample{n}"] for record in read_jsonl("samples.jsonl") for n in (0, 1)]
    # A token is one character or the end-of-text token, and a full stop counts from the third token on.
    ends = [text.replace("<|endoftext|>", "#").find(".", 2) for text in texts]
    cut = [text.replace("<|endoftext|>", "#")[: end + 1] for text, end in zip(texts, ends, strict=True) if end >= 0]
    rewards = brevity([], [text.replace("#", "<|endoftext|>") for text in cut])
    unended = len(texts) - len(cut)
    assert 0 < unended < len(texts)

    plain, plain_labels = judged(brevity)
    assert f"{unended} did not end" in capsys.readouterr().out
    assert plain["mean_score"] == pytest.approx((sum(rewards) + unended * min(rewards)) / len(texts))
    shifted, shifted_labels = judged(brevity_plus_ten)
    assert shifted["mean_score"] == pytest.approx(plain["mean_score"] + 10)
    assert shifted["win_rate"] == plain["win_rate"] and shifted_labels == plain_labels
