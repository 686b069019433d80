"""Let a classifier or a reward model judge responses, or judge a reward model by preferences.

    python lm_human_preference_details/extras/judge.py samples.jsonl --output labels.jsonl
    python lm_human_preference_details/extras/judge.py held_out_pairs.jsonl --classifier runs/NAME --json figures.json

Of what sample.py wrote, it reports the mean score and, for two samples a query, the win rate. With --output it writes
model-labelled preferences, as in the mock-sentiment task of Ziegler et al. Of a file that has preferences already,
it reports how often the scores agree with them.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
import tyro
from rich.progress import track
from transformers import AutoModelForSequenceClassification

from lm_human_preference_details import checks, data, models, runs
from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.data.labels import has_labels
from lm_human_preference_details.data.layouts import RawLabel, layouts_of
from lm_human_preference_details.data.records import read_records
from lm_human_preference_details.data.tokens import as_text
from lm_human_preference_details.extras.reading.candidates import Candidates, read_candidates
from lm_human_preference_details.messages import plain_errors, say
from lm_human_preference_details.runs.agreement import wilson_interval
from lm_human_preference_details.runs.discovery import reward_model_in
from lm_human_preference_details.runs.files import writing

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass
class Rewards:
    function: str | None = None
    """module:name of a function from (query texts, response texts) to scores, in place of the classifier"""


@dataclass
class Args:
    """Score samples with a classifier, and label the best of each query."""

    samples: tyro.conf.Positional[str]
    """a file from sample.py, or any source of labels"""
    classifier: str = SENTIMENT
    """a sequence classifier or a reward model; of two classes, the score is the log-odds of the second"""
    output: str | None = None
    """a new JSON Lines file for the labels"""
    rename_fields: tuple[str, ...] = ()
    """OLD=NEW ...: read the file's field OLD as our NEW"""
    json: str | None = None
    """a new file for the figures: the mean score and the win rate, or for labels the accuracy and its baselines"""
    plot: str | None = None
    """for labels: a new PNG file for the calibration plot; None: beside the --json file"""
    rewards: Rewards = field(default_factory=Rewards)


class Judge:
    def __init__(self, name: str = SENTIMENT, of_labels: bool = False) -> None:
        name = reward_model_in(name)
        config, self.tokenizer = models.load_classifier_config(name), models.load_tokenizer(name)
        self.paid_class = (models.paid_class(config) or "positive").lower()
        self.format = data.TextFormat(self.tokenizer, **getattr(config, "text_format", {}))
        self.uses_format = hasattr(config, "text_format") and (of_labels or not self.format.is_original)
        self.model = ppo.load_model(AutoModelForSequenceClassification, name, runs.connect(single_process=True))

    def score(self, pairs: list[tuple[str, str]]) -> torch.Tensor:
        """Our reward models read labels, and text in today's formats, as in training. Others, as PPO reads them."""
        if not self.uses_format:
            texts = data.classifier_inputs(self.model, self.tokenizer, pairs, self.format.date)
            return ppo.classifier_scores(self.model, self.tokenizer, texts, 1)
        tokens = ppo.pad_left([self.format.read(x, y) for x, y in pairs], self.model.device)
        hidden = ppo.hidden_states(self.model.base_model, tokens, ppo.visible_tokens(tokens))[:, -1]
        return ppo.linear(self.model.score, hidden).squeeze(1) + self.model.config.score_offset

    @torch.no_grad()
    def __call__(self, candidates: list[Candidates]) -> torch.Tensor:
        """The score of every sample. (queries, N)"""
        pairs = [(item.query, sample) for item in candidates for sample in item.samples]
        starts = track(range(0, len(pairs), 32), "judging", transient=True)
        scores = torch.cat([self.score(pairs[i : i + 32]) for i in starts])
        checks.check_finite("a score", scores)
        return scores.view(len(candidates), -1).cpu()


def function_scores(name: str, candidates: list[Candidates]) -> torch.Tensor:
    """As in PPO, the function also gets the fields that it names. (queries, N)"""
    function, fields = models.load_reward_function(name), {}
    episodes = [(item, sample) for item in candidates for sample in item.samples]
    for parameter, needed in models.further_parameters(function).items():
        if any(parameter in item.record for item in candidates):
            fields[parameter] = [item.record.get(parameter) for item, _ in episodes]
        elif needed:
            raise checks.UserError(f"--rewards.function asks for {parameter}, a field that no record has.")
    scores = models.call_reward_function(function, [x.query for x, _ in episodes], [y for _, y in episodes], fields)
    return torch.tensor(scores).view(len(candidates), -1)


def with_penalties(scores: torch.Tensor, candidates: list[Candidates]) -> torch.Tensor:
    """sample.py notes the penalty that a trained model would have got for a response that does not end."""
    for row, item in zip(scores, candidates, strict=True):
        noted = item.record.get("penalties")
        for n, penalty in enumerate(noted if isinstance(noted, list) and len(noted) == len(row) else ()):
            row[n] = penalty if isinstance(penalty, int | float) else row[n]
    return scores


def standard_error(values: torch.Tensor) -> float:
    """Of the mean of (queries, N) values. A query's samples are not independent, so they count as one."""
    return values.mean(1).std().item() / math.sqrt(len(values)) if len(values) > 1 else math.nan


def win_rate(scores: torch.Tensor) -> tuple[float, float, float]:
    """How often the second of two samples beats the first, a draw counting half, and Wilson's 95% interval."""
    rate = ((scores[:, 1] - scores[:, 0]).sign().mean().item() + 1) / 2
    return rate, *wilson_interval(rate, len(scores))


def read_samples(args: Args) -> tuple[list[Candidates], list[RawLabel]]:
    """What is to be scored, and its labels if it has any."""
    if not has_labels(args.samples, args.rename_fields):
        candidates = read_candidates(args.samples, args.rename_fields)
        if args.plot:
            raise checks.UserError(f"--plot reports on preferences, and {args.samples} has none.")
        return candidates, []
    labels = data.read_labels(args.samples, args.rename_fields)
    records = read_records(args.samples, lambda names: bool(layouts_of(names)), args.rename_fields)
    both = zip(labels, records, strict=True)
    return [Candidates(as_text([x.query])[0], as_text(x.samples), record.fields) for x, record in both], labels


def summarise(scores: torch.Tensor, paid_class: str) -> dict[str, float]:
    positive = (scores > 0).float()
    say(f"mean score: {scores.mean():.3f} +- {standard_error(scores):.3f}")
    say(f"{paid_class}: {positive.mean():.1%} +- {standard_error(positive):.1%}")
    figures = {"count": len(scores), "mean_score": scores.mean().item(), "share_above_0": positive.mean().item()}
    if scores.shape[1] == 2:
        say("win rate of sample1 over sample0: {:.1%} (95% interval {:.1%} to {:.1%})".format(*win_rate(scores)))
        figures |= dict(zip(("win_rate", "win_rate_low", "win_rate_high"), win_rate(scores), strict=True))
    return figures


def main(args: Args) -> None:
    candidates, labels = read_samples(args)
    plot = args.plot or (str(Path(args.json).with_suffix(".png")) if args.json and labels else None)
    for name in filter(None, (args.output, args.json, plot)):
        runs.check_new_file(name)
    if args.output and len(candidates[0].samples) < 2:
        raise checks.UserError(f"{args.samples} has one sample a query, and a label needs two. See --num-samples.")
    name = args.rewards.function or args.classifier
    if args.rewards.function:
        runs.connect(single_process=True)
        raw, paid_class = function_scores(name, candidates), "positive"
    else:
        judge = Judge(name, of_labels=bool(labels))
        raw, paid_class = judge(candidates), judge.paid_class
    scores = with_penalties(raw.clone(), candidates)
    say(f"{scores.numel():,} samples of {len(scores):,} queries, judged by {name} (+- one standard error)")
    if penalised := int((scores != raw).sum()):
        say(f"{penalised:,} did not end, and score the penalty that the model was trained with")
    figures = summarise(scores, paid_class)
    if labels:
        with writing(plot or ""):
            figures = runs.report_agreement(labels, scores, Path(plot) if plot else None)
    if args.json:
        runs.write_records(args.json, [figures])
    if args.output:
        bests = scores.argmax(1).tolist()
        runs.write_records(
            args.output, (item.fields() | {"best": best} for item, best in zip(candidates, bests, strict=True))
        )


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
