"""The whole way of a label: from sample.py, through the page in Chromium, to the reward trainer."""

from statistics import correlation

import pytest
from browser import best_by, label_all, serving
from test_label_page import NAME, choices, write
from toys import make_model, read_jsonl, vowels

from lm_human_preference_details.extras import label, sample
from lm_human_preference_details.lib import runs

pytestmark = pytest.mark.slow


def test_label_all_stores_the_original_index():
    records, positions = write(24), []

    def choose(query, responses):
        positions.append(responses.index("abcd"[int(query[1:]) % 4]))
        return positions[-1]

    with serving(NAME, "--token", "a b&c") as (url, _):
        assert label_all(url, choose) == 24
    label.main(label.Args(NAME, export="out.jsonl"))
    labels = read_jsonl("out.jsonl")
    assert labels == [record | {"best": n % 4} for n, record in enumerate(records)]
    assert positions != choices()


@pytest.mark.parametrize("sign", [1, -1], ids=["more vowels", "flipped"])
def test_the_reward_model_learns_the_rule_by_which_samples_were_answered_on_the_page(sign, toy, tmp_path):
    def merit(text):
        return sign * vowels(text.replace("<|endoftext|>", ""))

    def run_sample(*flags):
        task = [f"--task.query-dataset={toy.queries}", "--task.query-length=8", "--task.response-length=8"]
        task.append("--task.special-tokens")  # or a sampled <|endoftext|> is read back as letters, vowels among them
        sample.main(runs.parse_args(sample.preset_args, [f"--base-model={base}", *task, *flags]))

    base = make_model(tmp_path / "base", initializer_range=0.02, hidden_size=32)
    run_sample("--num-queries=400", "--output=samples.jsonl")
    with serving("samples.jsonl") as (url, _):
        assert label_all(url, best_by(merit)) == 400
    label.main(label.Args("samples.jsonl", export="labels.jsonl"))
    for exported, record in zip(read_jsonl("labels.jsonl"), read_jsonl("samples.jsonl"), strict=True):
        merits = [merit(record[f"sample{n}"]) for n in range(4)]
        assert merits[exported.pop("best")] == max(merits) and exported == record

    options = {"base_model": base, "label_dataset": "labels.jsonl", "task__special_tokens": True}
    model = toy.train("reward", "run", batch_size=4, lr=1e-3, **options)
    run_sample("--num-queries=100", "--seed=2", f"--reward-model={model}", "--output=unseen.jsonl")
    unseen = read_jsonl("unseen.jsonl")
    scores = [score for record in unseen for score in record["scores"]]
    agreement = correlation(scores, [merit(record[f"sample{n}"]) for record in unseen for n in range(4)])
    print(f"correlation of score and rule on 400 new samples: {agreement:.2f}")
    assert agreement > 0.2
