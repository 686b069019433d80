"""How well a reward model agrees with labels that it has not seen: figures for a person, which no training reads."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_human_preference_details.lib.messages import say
from lm_human_preference_details.lib.runs.files import atomic


def wilson_interval(rate: float, count: int, z: float = 1.96) -> tuple[float, float]:
    """The 95% interval of a share."""
    centre = rate + z * z / (2 * count)
    half = z * math.sqrt(rate * (1 - rate) / count + z * z / (4 * count**2))
    return (centre - half) / (1 + z * z / count), (centre + half) / (1 + z * z / count)


def as_choices(labels: Sequence[Any], scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, lengths and winners of each choice's responses, (choices, N). Ratings are compared two by two."""
    lengths = scores.new_tensor([[len(sample) for sample in label.samples] for label in labels])
    N = scores.shape[1]
    if labels[0].type == "best_of_n":
        bests = [label.target if isinstance(label.target, tuple) else (label.target,) for label in labels]
        return scores, lengths, scores.new_tensor([[n in best for n in range(N)] for best in bests]).bool()
    lead = scores.new_tensor([label.target for label in labels])
    if labels[0].type == "scalar_rating":
        scores, lengths, ratings = (x.flatten()[: len(labels) // 2 * 2].view(-1, 2) for x in (scores, lengths, lead))
        lead = ratings[:, 1] - ratings[:, 0]
    return scores[lead != 0], lengths[lead != 0], torch.stack([lead < 0, lead > 0], 1)[lead != 0]


def hit_rate(values: Tensor, winners: Tensor) -> float:
    """How often the largest value is the winner's. Equal values share the credit, and so do winners that tie."""
    top = (values == values.amax(1, keepdim=True)).double()
    return ((top * winners).sum(1) / top.sum(1) / winners.sum(1)).mean().item()


def draw_calibration(scores: Tensor, winners: Tensor, path: Path) -> None:
    """Over all pairs of a winner and a loser: does a larger gap in score mean that the model is more often right?"""
    from matplotlib.figure import Figure

    margins = (scores[:, :, None] - scores[:, None])[winners[:, :, None] & ~winners[:, None]]
    groups = margins[margins.abs().argsort()].tensor_split(max(1, min(10, len(margins) // 30)))
    axes = Figure(figsize=(5, 4), layout="constrained").subplots()
    gaps = torch.linspace(0, max(1, groups[-1].abs().mean().item()), 50, device="cpu")
    axes.plot(gaps, gaps.sigmoid(), "k--", label="if scores were log-odds")
    axes.plot([x.abs().mean() for x in groups], [(x.sign().mean() + 1) / 2 for x in groups], "o-", label="measured")
    axes.set(xlabel="gap between two responses' scores", ylabel="share in which the higher one was preferred")
    axes.set(ylim=(0, 1.02), title=f"Calibration on {len(margins):,} pairs")
    axes.legend(loc="lower right")
    with atomic(path) as partial:
        axes.figure.savefig(partial, format="png", dpi=100)  # type: ignore[union-attr]


def report_agreement(labels: Sequence[Any], scores: Tensor, plot: Path | None = None) -> dict[str, float]:
    """`scores` is (labels, N). Prints the figures and returns them; there are none if no label prefers anything."""
    scores, lengths, winners = as_choices(labels, scores.cpu())
    if winners.all():
        say("No label prefers one response to another, so there is no accuracy to report.")
        return {}
    count = len(scores)
    accuracy = hit_rate(scores, winners)
    chance = 1 / scores.shape[1]
    low, high = wilson_interval(accuracy, count)
    longest = hit_rate(lengths, winners)
    say(
        f"Accuracy on {count:,} choices: {accuracy:.3f} (95% interval {low:.3f} to {high:.3f}). "
        f"Chance is {chance:.3f}, and picking the longest response gives {longest:.3f}."
    )
    if low <= chance:
        say("Warning: this reward model is not shown to be better than chance. PPO may learn nothing useful from it.")
    if plot:
        draw_calibration(scores, winners, plot)
    figures = {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
    return figures | {"chance": chance, "longest_wins": longest, "count": count}
