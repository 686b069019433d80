"""The options of a run and of its tracking, as the types of an extra's own fields, whose order is released."""

from typing import Annotated

from tyro.conf import arg

from lm_human_preference_details.options import FREE

__all__ = ["PROJECT", "ExpName", "RunDir", "Track", "WandbEntity", "WandbProject"]

PROJECT = "lm-human-preference-details"
RunDir = Annotated[str | None, FREE, arg(help="where results go, or the run to continue; None: a new folder")]
ExpName = Annotated[str | None, FREE, arg(help="the experiment's name in W&B; None: this script's")]
Track = Annotated[bool, FREE, arg(help="log to Weights & Biases")]
WandbProject = Annotated[str, FREE, arg(help="the W&B project")]
WandbEntity = Annotated[str | None, FREE, arg(help="the W&B team or user")]
