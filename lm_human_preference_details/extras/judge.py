"""Let a classifier or a reward model judge responses, or judge a reward model by preferences.

    python lm_human_preference_details/extras/judge.py samples.jsonl --output labels.jsonl
    python lm_human_preference_details/extras/judge.py held_out_pairs.jsonl --classifier runs/NAME --json figures.json

Of what sample.py wrote, it reports the mean score and, for two samples a query, the win rate. With --output it writes
model-labelled preferences, as in the mock-sentiment task of Ziegler et al. Of a file that has preferences already,
it reports how often the scores agree with them.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import tyro
from rich.progress import track
from transformers import AutoModelForSequenceClassification

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras.lib.candidates import Candidates, read_candidates
from lm_human_preference_details.lib import checks, data, models, runs
from lm_human_preference_details.lib.data import spacing
from lm_human_preference_details.lib.data.labels import has_labels
from lm_human_preference_details.lib.data.layouts import RawLabel, layouts_of
from lm_human_preference_details.lib.data.records import read_records
from lm_human_preference_details.lib.data.tokens import as_text
from lm_human_preference_details.lib.messages import plain_errors, say
from lm_human_preference_details.lib.runs.agreement import wilson_interval
from lm_human_preference_details.lib.runs.discovery import reward_model_in, reward_stage_of
from lm_human_preference_details.lib.runs.files import writing

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass
class Rewards:
    function: str | None = None
    """module:name of a function from (query texts, response texts) to scores, in place of the classifier"""
    good_class: str | None = None
    """of the classifier's two classes, the name of the one to reward; None: the one that is named positive"""


@dataclass
class Args:
    """Score samples with a classifier, and label the best of each query."""

    samples: tyro.conf.Positional[str]
    """a file from sample.py, or any source of labels"""
    classifier: str = SENTIMENT
    """a sequence classifier or a reward model; of two classes, the score is the log-odds of the good one"""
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
    """One of our reward models reads texts as in its training. Any other classifier reads them as it does in PPO."""

    def __init__(self, name: str = SENTIMENT, of_labels: bool = False, good_class: str | None = None) -> None:
        name = reward_model_in(name)
        config, self.tokenizer = models.load_classifier_config(name), models.load_tokenizer(name)
        self.good_class, self.num_cut = models.good_class(config, good_class), 0
        task = reward_stage_of(config).get("task", {})  # the small scripts record their lengths only there
        lengths = {option: task[option] for option in ("query_length", "response_length") if option in task}
        self.format = data.TextFormat(self.tokenizer, **lengths | getattr(config, "text_format", {}))
        if self.format.is_original and not of_labels:  # PPO gives it the whole of a sample
            self.format = data.TextFormat(self.tokenizer)
        self.model = ppo.load_model(AutoModelForSequenceClassification, name, runs.connect(single_process=True))

    def row(self, query: str, sample: str) -> list[int]:
        """The tokens of a label, as one of our reward models was trained on them."""
        form = self.format
        if not form.chat:
            query, (sample,) = spacing.joined(query, [sample])
        if form.is_original:
            whole_query, whole_sample = data.encode(self.tokenizer, [str(form.checked(query)), sample])
            row = whole_query[: form.query_length] + whole_sample[: form.response_length]
            is_cut = len(row) < len(whole_query + whole_sample)
        else:
            row = form.read(query, sample)
            is_cut = form.fit(query) != query or form.fit_response(query, sample) != form.bare(query, sample)
        limit = checks.context_length(self.model.config) or len(row)
        self.num_cut += is_cut or len(row) > limit
        return row[-limit:]

    def score(self, pairs: list[tuple[str, str]]) -> torch.Tensor:
        if not hasattr(self.model.config, "score_offset"):
            texts = data.classifier_inputs(self.model, self.tokenizer, pairs, self.format.date)
            self.num_cut += data.count_too_long(self.model, self.tokenizer, texts)
            good = models.good_class_index(self.model.config, self.good_class)
            return ppo.classifier_scores(self.model, self.tokenizer, texts, good)
        tokens = ppo.pad_left([self.row(*pair) for pair in pairs], self.model.device)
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
    return torch.tensor(scores, dtype=torch.float64).view(len(candidates), -1)


def noted(item: Candidates, name: str) -> list[Any]:
    """What sample.py has noted of each sample, or None for each."""
    notes = item.record.get(name)
    return notes if isinstance(notes, list) and len(notes) == len(item.samples) else [None] * len(item.samples)


def cut_as_in_ppo(item: Candidates) -> Candidates:
    """PPO scores a response only up to the task's truncation token."""
    samples = []
    for sample, length in zip(item.samples, noted(item, "cuts"), strict=True):
        samples.append(type(sample)(sample[:length]) if isinstance(length, int) else sample)
    return replace(item, samples=samples)


def with_penalties(scores: torch.Tensor, candidates: list[Candidates]) -> torch.Tensor:
    """A response that did not end gets the lowest score of any that did. A fixed one would not suit every scale."""
    is_penalised = torch.tensor([[each is not None for each in noted(item, "penalties")] for item in candidates])
    if not is_penalised.any():
        return scores
    lowest = scores.min() if is_penalised.all() else scores[~is_penalised].min()
    say(f"{int(is_penalised.sum()):,} did not end, and get the lowest score of those that did, which is {lowest:.3f}")
    return torch.where(is_penalised, lowest, scores)


def best_of(item: Candidates, scores: torch.Tensor) -> int | list[int]:
    """The sample with the highest score, or all that tie. A copy ties too, though a batch may round it otherwise."""
    top = scores.max()
    texts = {sample for sample, score in zip(item.samples, scores, strict=True) if score == top}
    winners = [n for n, sample in enumerate(item.samples) if sample in texts]
    return winners if len(winners) > 1 else winners[0]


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
    tokenizer = None if args.rewards.function else models.load_tokenizer(reward_model_in(args.classifier))
    texts = [(as_text([label.query, *label.samples], tokenizer), record.fields) for label, record in both]
    return [Candidates(query, samples, fields) for (query, *samples), fields in texts], labels


def summarise(scores: torch.Tensor, good_class: str | None) -> dict[str, float]:
    positive = (scores > 0).float()
    say(f"mean score: {scores.mean():.3f} +- {standard_error(scores):.3f}")
    say(f"{(good_class or 'positive').lower()}: {positive.mean():.1%} +- {standard_error(positive):.1%}")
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
    scored = [cut_as_in_ppo(item) for item in candidates]
    if args.rewards.function:
        runs.connect(single_process=True)
        scores = function_scores(name, scored)
        good_class = None
    else:
        judge = Judge(name, of_labels=bool(labels), good_class=args.rewards.good_class)
        scores = judge(scored)
        good_class = judge.good_class
        if judge.num_cut:
            say(f"{judge.num_cut:,} texts were too long for {name}, and were cut")
    say(f"{scores.numel():,} samples of {len(scores):,} queries, judged by {name} (+- one standard error)")
    scores = with_penalties(scores, candidates)
    figures = summarise(scores, good_class)
    if labels:
        with writing(plot or ""):
            figures = runs.report_agreement(labels, scores, Path(plot) if plot else None)
    if args.json:
        runs.write_records(args.json, [figures])
    if args.output:
        judged = zip(candidates, scores, strict=True)
        runs.write_records(args.output, (item.fields() | {"best": best_of(item, row)} for item, row in judged))


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
