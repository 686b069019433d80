"""Data and numbers that end a run. Callers pass what all processes share, so all of them stop together."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from lm_human_preference_details.lib import data
from lm_human_preference_details.lib.messages import UserError, brief, say
from lm_human_preference_details.lib.protocols import Penalty, RewardOptions, TaskOptions

TEXTS_TO_TRY = 5000


def check_split(num_train: int, usable: int, available: int, args: RewardOptions) -> None:
    asked = args.labels.num_train
    batch = args.batch_size
    source = data.name_of(args.label_dataset)
    if available < batch or not num_train:
        raise UserError(
            f"{source} gives {usable} labels to train on, fewer than one batch of {batch}. "
            f"Add labels, or set --batch-size to {usable} or less."
        )
    if num_train > available or num_train % batch:
        raise UserError(
            f"--labels.num-train is {asked}; it must be a multiple of --batch-size ({batch}), and {source} "
            f"has {available} labels. {max(batch, min(num_train, available) // batch * batch)} would work."
        )


def check_labels(
    train: Sequence[data.Label], all_targets: Collection[object], longest: int, window: int | None
) -> None:
    if train[0].type != "best_of_n" and len({label.target for label in train}) == 1:
        why = "the file is sorted, and its first labels train. Add --labels.hold-out by-prompt"
        why = why if len(all_targets) > 1 else "there is nothing to learn"
        raise UserError(f"every training label is {train[0].target:g}: {why}.")
    if all(len(label.samples) > 1 and label.samples.count(label.samples[0]) == len(label.samples) for label in train):
        raise UserError("in every training label the responses are identical, as they are cut: nothing can be learned.")
    if window and longest > window:  # GPT-Neo's window counts columns, not positions
        raise UserError(
            f"a query and all its samples come to {longest} tokens, and this model attends to {window}. "
            "Lower --task.query-length or --task.response-length."
        )


def check_queries(query_at: Callable[[int], list[int]], texts: data.Texts, task: TaskOptions) -> None:
    """The stream repeats, so if it gives one query it never runs dry."""
    tried = min(len(texts), TEXTS_TO_TRY)
    if not any(map(query_at, range(tried))):
        start = task.start_text and f"the token {task.start_text!r} (--task.start-text)"
        end = task.end_text and f"the token {task.end_text!r} within {task.query_length} tokens (--task.end-text)"
        needs = " and then ".join(filter(None, (start, end)))
        why = f"A text needs {needs}; None switches a rule off" if needs else "They are empty"
        example = brief(texts.raw([0])[0])
        raise UserError(f"{texts.source}: none of {tried:,} texts tried gives a query. {why}. The first is {example}.")
    usable = [bool(query_at(position)) for position in range(min(tried, 20))]
    if sum(usable) < len(usable) / 2:
        say(f"{texts.source}: only {sum(usable)} of the first {len(usable)} texts give a query.")


def check_pretraining_texts(texts: data.Texts | None) -> None:
    if texts and not any(len(texts[index]) > 1 for index in range(min(len(texts), TEXTS_TO_TRY))):
        raise UserError(f"--ppo.ptx-dataset {texts.source}: its texts have under two tokens, so nothing to predict.")


def check_fields(parameters: dict[str, bool], *sources: data.Texts | None) -> None:
    for texts in filter(None, sources):
        if absent := [name for name, needed in parameters.items() if needed and name not in texts.fields]:
            raise UserError(f"--rewards.function asks for {absent[0]}, a field that no record of {texts.source} has.")


def warn_if_idle(updates: int, total: int, score: Tensor, penalty: Penalty) -> None:
    """`updates`: how many in a row have given every response the same `score`."""
    if updates == min(3, total):
        cure = ". If none ended, raise --task.response-length, or give --task.penalty-reward-value None"
        may_be_penalty = penalty is not None and score <= (-1 if isinstance(penalty, str) else penalty)
        say(f"Warning: nothing is learned, as all responses keep scoring {score:g}{cure if may_be_penalty else ''}.")


def check_finite(what: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise UserError(
            f"{what} is NaN or infinite, so the run has stopped; its last checkpoint is untouched. "
            "The usual causes are a learning rate that is too large and a model with damaged weights."
        )


def check_spread(std: Tensor) -> None:
    check_finite("a reward sampled for normalisation", std)
    if std < 1e-6:
        raise UserError(
            "all responses sampled for normalisation got the same reward, so they cannot be scaled to deviation 1. "
            "Raise --normalize-samples or --task.temperature, or lower --lr."
        )
