"""What both stages do first: take up a stored run's settings, and find how the base model reads text."""

from collections.abc import Callable
from typing import TypeVar

from transformers import PretrainedConfig

from lm_human_preference_details.lib import checks, data, models, runs
from lm_human_preference_details.lib.options import Options
from lm_human_preference_details.lib.protocols import Penalty, StageOptions

S = TypeVar("S", bound=StageOptions)
Presets = Callable[[str], Options]  # a trainer's `preset_args`
PAPER_PENALTY = -1.0


def checked_start(args: S, stage: str, preset_args: Presets) -> S:
    """Give `args`, with the defaults that its run began with. From here on, the hub serves that run's commits."""
    runs.keep_commits(args.run_dir)
    checks.check_preset(args, preset_args)
    runs.check_login(args.track)
    return runs.as_started(args, stage)


def load_format(args: StageOptions, stage: str) -> tuple[PretrainedConfig, data.TextFormat]:
    """The base model's config, and how it reads text in this stage."""
    config, tokenizer = models.load_base_model_parts(args.base_model)
    form = models.load_text_format(args.base_model, tokenizer, args.task, runs.stored_format(args.run_dir, stage))
    checks.check_stage(args, config, form)
    return config, form


def resolved_penalty(penalty: Penalty, is_outside_reward: bool) -> Penalty:
    """What `auto` stands for. The paper's penalty suits only the scale of our own reward models."""
    if penalty != "auto":
        return penalty
    return "lowest" if is_outside_reward else PAPER_PENALTY
