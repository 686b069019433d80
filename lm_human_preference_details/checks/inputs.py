"""Before a stage starts: check its options, fill in those left open, and open everything that it will read."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from accelerate import Accelerator

from lm_human_preference_details import data
from lm_human_preference_details.checks import models, settings
from lm_human_preference_details.checks.functions import load_reward_function
from lm_human_preference_details.data.sources import absolute, is_local
from lm_human_preference_details.messages import UserError, brief, say
from lm_human_preference_details.runs import discovery, tracking

TEXTS_TO_TRY = 5000


@dataclass
class Inputs:
    tokenizer: Any
    texts: Any  # data.Texts; None in a reward stage that does not normalise
    fingerprints: dict[str, str]  # by the option that names the data or model
    notes: dict[str, Any] = field(default_factory=dict)  # further entries for config.json
    train: Sequence[data.Label] = ()
    test: Sequence[data.Label] = ()
    reward_model: str = ""
    reward_function: Any = None
    ptx_texts: data.Texts | None = None
    preview_texts: data.Texts | None = None


def prepare_reward(args: Any, accelerator: Accelerator) -> tuple[Any, Inputs]:
    settings.check_reward_settings(args, accelerator.num_processes)
    tracking.check_login(args.track, accelerator)
    config, tokenizer = models.load_base_model_parts(args.base_model)
    task = args.task
    settings.check_task(task, config, tokenizer)
    settings.check_frozen_layers(args.num_frozen_layers, config)

    raw = data.read_labels(args.label_dataset)
    num_train = settings.count_training_labels(args, len(raw))
    num_test = min(len(raw) - num_train, args.labels.max_test or len(raw))
    say(
        f"Labels: {len(raw):,} from {args.label_dataset} ({raw[0].type}, {len(raw[0].samples)} samples each); "
        f"training on the first {num_train:,}, testing on the next {num_test:,}"
    )
    labels = data.tokenize_labels(raw[: num_train + num_test], tokenizer, task.query_length, task.response_length)
    del raw
    if labels[0].type != "best_of_n" and len({label.target for label in labels[:num_train]}) == 1:
        raise UserError(
            f"{args.label_dataset}: every training label is {labels[0].target:g}, so there is nothing to learn."
        )
    fingerprints = {"base_model": models.model_fingerprint(args.base_model), "label_dataset": fingerprint(labels)}

    texts = None
    if settings.normalizes(args):
        texts = data.load_texts(task.query_dataset or args.label_dataset, tokenizer, task.query_length)
        fingerprints["task.query_dataset"] = texts.fingerprint()
    else:
        say("Rewards will not be normalised.")
    longest = max(len(label.query) + sum(map(len, label.samples)) for label in labels)
    if longest > getattr(config, "window_size", longest):  # GPT-Neo's window counts columns, not positions
        raise UserError(
            f"a query and all its samples come to {longest} tokens, and this model attends to {config.window_size}. "
            "Lower --task.query-length or --task.response-length."
        )
    args = settings.fit_micro_batches(
        args, config, max(longest, settings.row_length(task, tokenizer)), 0, accelerator.device
    )
    args = replace(args, labels=replace(args.labels, num_train=num_train))
    notes = {"label_type": labels[0].type, "label_source": absolute(args.label_dataset)}
    return args, Inputs(tokenizer, texts, fingerprints, notes, labels[:num_train], labels[num_train:])


def fingerprint(labels: Sequence[data.Label]) -> str:
    """Of the tokens and targets, so the same labels have the same one in any container."""
    digest = hashlib.sha256()
    for label in labels:
        target = label.target if isinstance(label.target, tuple) else float(label.target)
        digest.update(str([label.type, target, list(label.query), *map(list, label.samples)]).encode())
    return digest.hexdigest()


def check_policy_stage(args: Any, accelerator: Accelerator) -> tuple[Any, Any]:
    """All that can be checked before the reward model exists. Returns the resolved options and the tokenizer."""
    settings.check_policy_settings(args, accelerator.num_processes)
    tracking.check_login(args.track, accelerator)
    config, tokenizer = models.load_base_model_parts(args.base_model)
    settings.check_task(args.task, config, tokenizer)
    settings.check_frozen_layers(args.num_frozen_layers, config)
    task = settings.resolve_truncation(args.task, config, tokenizer)
    length = settings.row_length(task, tokenizer)
    logits = length if args.ppo.ptx_coef else task.response_length
    ppo = settings.fit_micro_batches(args.ppo, config, length, logits, accelerator.device)
    return replace(args, task=task, ppo=ppo), tokenizer


def check_before_reward_stage(
    args: Any, reward_args: Any, accelerator: Accelerator, open_stream: Callable[..., Any]
) -> None:
    """The policy stage's settings, and those of its queries that the reward stage is not about to open anyway."""
    args, tokenizer = check_policy_stage(args, accelerator)
    if args.ppo.ptx_dataset:
        load_pretraining_texts(args, tokenizer)
    queries = None if settings.normalizes(reward_args) else args.task.query_dataset or reward_args.label_dataset
    for source in filter(None, (queries, args.preview_dataset)):
        open_stream(data.load_texts(source, tokenizer, args.task.query_length), args.task, accelerator.device)


def prepare_policy(args: Any, accelerator: Accelerator) -> tuple[Any, Inputs]:
    args, tokenizer = check_policy_stage(args, accelerator)
    task, reward_config = args.task, None
    settings.note_rounding(args.ppo)
    inputs = Inputs(tokenizer, None, {"base_model": models.model_fingerprint(args.base_model)})
    if args.rewards.function:
        inputs.reward_function = load_reward_function(args.rewards.function)
    else:
        inputs.reward_model = discovery.find_reward_model(args)
        say(f"Reward model: {inputs.reward_model}")
        reward_config = check_reward_model(inputs.reward_model, task)
        inputs.fingerprints["rewards.trained_model"] = models.model_fingerprint(inputs.reward_model)
        args = replace(args, rewards=replace(args.rewards, trained_model=absolute(inputs.reward_model)))
    inputs.notes["rewards.label_dataset"] = getattr(reward_config, "label_dataset", None)

    inputs.texts = data.load_texts(task.query_dataset or labels_of(reward_config), tokenizer, task.query_length)
    inputs.fingerprints["task.query_dataset"] = inputs.texts.fingerprint()
    if args.ppo.ptx_dataset:
        inputs.ptx_texts = load_pretraining_texts(args, tokenizer)
        inputs.fingerprints["ppo.ptx_dataset"] = inputs.ptx_texts.fingerprint()
    if args.preview_dataset:
        inputs.preview_texts = data.load_texts(args.preview_dataset, tokenizer, task.query_length)
    return args, inputs


def load_pretraining_texts(args: Any, tokenizer: Any) -> data.Texts:
    texts = data.load_texts(args.ppo.ptx_dataset, tokenizer, args.task.query_length + args.task.response_length)
    if not any(len(texts[index]) > 1 for index in range(min(len(texts), TEXTS_TO_TRY))):
        raise UserError(f"--ppo.ptx-dataset {texts.source}: its texts have under two tokens, so nothing to predict.")
    return texts


def labels_of(reward_config: Any) -> str:
    """Where a reward model's labels are: where they were, or else under the same name from here."""
    if not hasattr(reward_config, "label_source"):
        raise UserError("--task.query-dataset is needed: this reward has no labels whose prompts could serve.")
    if is_local(reward_config.label_source):
        return reward_config.label_source
    if os.path.isabs(reward_config.label_source) and not is_local(reward_config.label_dataset):
        raise UserError(f"the labels are no longer at {reward_config.label_source}. Give them as --task.query-dataset.")
    return reward_config.label_dataset


def check_reward_model(name: str, task: Any) -> Any:
    config = models.load_classifier_config(name)
    if not hasattr(config, "score_offset"):  # another classifier counts in its own tokens
        if task.query_length + task.response_length > (models.context_length(config) or math.inf):
            say(f"{name} reads {models.context_length(config)} tokens at most; a longer text will lose its start.")
        return config
    limit = models.context_length(config)
    if limit and task.query_length + task.response_length > limit:
        raise UserError(
            f"--task.query-length and --task.response-length must add up to {limit} or less, the context of {name}."
        )
    return config


def check_queries(query_at: Callable[[int], list[int]], texts: data.Texts, task: Any) -> None:
    """The stream repeats, so if it gives one query it never runs dry."""
    tried = min(len(texts), TEXTS_TO_TRY)
    if any(query_at(position) for position in range(tried)):
        usable = [bool(query_at(position)) for position in range(min(tried, 20))]
        if sum(usable) < len(usable) / 2:
            say(f"{texts.source}: only {sum(usable)} of the first {len(usable)} texts give a query.")
        texts.counts.clear()
        return
    needs = []
    if task.start_text:
        needs.append(f"the token {task.start_text!r} (--task.start-text)")
    if task.end_text:
        needs.append(f"the token {task.end_text!r} within {task.query_length} tokens of its start (--task.end-text)")
    why = f"A text needs {' and then '.join(needs)}; None switches a rule off" if needs else "They are empty"
    example = brief(data.decode(texts.tokenizer, [texts[0]])[0])
    raise UserError(f"{texts.source}: none of {tried:,} texts tried gives a query. {why}. The first text is {example}.")
