"""The start of a trainer's stage: its options are checked, and what it has read is noted for config.json."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from accelerate import Accelerator

from lm_human_preference_details import checks, data, models
from lm_human_preference_details.options import Options
from lm_human_preference_details.runs.config import as_started, code_hash
from lm_human_preference_details.runs.tracking import check_login

__all__ = ["checked_start", "reward_provenance", "with_policy_provenance"]


def checked_start(args: Any, stage: str, preset_args: Callable[[str], Options], accelerator: Accelerator) -> Any:
    checks.check_preset(args, preset_args)
    args = as_started(args, stage)
    (checks.check_policy_settings if stage == "policy" else checks.check_reward_settings)(
        args, accelerator.num_processes
    )
    check_login(args.track)
    return args


def good_class_of(args: Any, reward_config: Any) -> str | None:
    return args.rewards.good_class


def reward_provenance(
    args: Any, labels: Sequence[data.Label], texts: data.Texts | None, form: data.TextFormat
) -> tuple[dict[str, str], dict[str, Any]]:
    prints = models.fingerprints({"base_model": args.base_model, "task.query_dataset": texts})
    notes = {
        "label_type": labels[0].type,
        "label_source": data.absolute(args.label_dataset),
        "text_format": form.record(),
    }
    return prints | {"label_dataset": data.labels_fingerprint(labels)}, notes


def with_policy_provenance(inputs: Any, args: Any, reward_config: object) -> Any:
    read = {"base_model": args.base_model, "initial_policy": args.initial_policy, "eval_dataset": inputs.eval_texts}
    read |= {"rewards.trained_model": inputs.reward_model, "task.query_dataset": inputs.texts}
    form = inputs.texts.format
    notes = {"rewards.label_dataset": getattr(reward_config, "label_dataset", None), "text_format": form.record()}
    notes |= {"end_tokens": list(form.end_tokens), "code.reward_function": code_hash(inputs.reward_function)}
    return replace(inputs, fingerprints=models.fingerprints(read | {"ppo.ptx_dataset": inputs.ptx_texts}), notes=notes)
