"""Numbers that end a run. Callers pass values that all processes share, so all of them stop together."""

from torch import Tensor

from lm_human_preference_details.messages import UserError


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
