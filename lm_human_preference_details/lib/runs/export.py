"""model/: a finished model as a Hugging Face folder, which loads without this package."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, GenerationConfig, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from lm_human_preference_details.lib.data import TextFormat, Tokenizer, absolute, hub
from lm_human_preference_details.lib.data.sources import bundled, is_local
from lm_human_preference_details.lib.messages import optional, say
from lm_human_preference_details.lib.options import as_dict, flatten
from lm_human_preference_details.lib.runs import files
from lm_human_preference_details.lib.runs.config import FORMAT_VERSION
from lm_human_preference_details.lib.runs.discovery import task_of
from lm_human_preference_details.lib.runs.display import HEADLINES
from lm_human_preference_details.lib.runs.logs import read_metrics
from lm_human_preference_details.lib.runs.privacy import public_name, public_options
from lm_human_preference_details.lib.runs.run import Run


def write_model(folder: Path, model: PreTrainedModel, tokenizer: Tokenizer, card: str = "") -> None:
    model.config.format_version = FORMAT_VERSION
    disable_progress_bar()
    with files.atomic(folder) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        (partial / "README.md").write_text(card)


def adapted_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def merge_adapters(model: PreTrainedModel) -> None:
    for name, layer in adapted_layers(model).items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())


def write_adapter(run: Run, model: PreTrainedModel, task_type: str, head: torch.Tensor | None = None) -> None:
    """adapter/, for stock peft. A reward model's has its `head` too."""
    if not (layers := adapted_layers(model.base_model)):
        return
    prefix = f"base_model.model.{model.base_model_prefix}"
    first = next(iter(layers.values()))
    tensors = {f"{prefix}.{name}": x for name, x in model.base_model.state_dict().items() if ".lora_" in name}
    tensors = {name.replace(".default.", "."): x for name, x in tensors.items()}
    tensors |= {} if head is None else {"base_model.model.score.weight": head.detach()}
    sizes = {"r": first.r["default"], "lora_alpha": first.lora_alpha["default"], "fan_in_fan_out": first.fan_in_fan_out}
    config = optional("peft", "lora").LoraConfig(task_type=task_type, target_modules=list(layers), **sizes)
    config.base_model_name_or_path = absolute(model.name_or_path)
    config.revision = hub.commits().get(f"model {model.name_or_path}")
    files.remove(run.dir / "adapter")
    with files.atomic(run.dir / "adapter") as partial:
        config.save_pretrained(partial)
        save_file(tensors, partial / "adapter_model.safetensors")


def end_tokens(run: Run, tokenizer: Tokenizer, of_base: int | list[int] | None) -> int | list[int] | None:
    """Where stock `generate` is to stop: as the base model does, and at whatever ended a response in training."""
    if sampled_until := run.config.get("end_tokens"):
        return sampled_until
    ends = of_base if isinstance(of_base, list) else [of_base]
    learned = [tokenizer.eos_token_id, *TextFormat(tokenizer, **run.config.get("text_format", {})).end_of_turn]
    return sorted({id for id in ends + learned if id is not None}) if set(learned) - {*ends, None} else of_base


def write_language_model(run: Run, folder: Path, lm: PreTrainedModel, tokenizer: Tokenizer, temperature: float) -> None:
    """Its generation settings are those it was trained under, not the base model's."""
    ids = {name: getattr(lm.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if (ids["pad_token_id"] or 0) < 0:  # early Llama models have -1, which the library loads but will not save
        ids["pad_token_id"] = None
    ids["eos_token_id"] = end_tokens(run, tokenizer, ids["eos_token_id"])
    merge_adapters(lm)
    lm.generation_config = GenerationConfig(do_sample=True, temperature=temperature, top_k=0, **ids)
    lm.config.update({"trained_task": task_of(run.config)})
    write_model(folder, lm, tokenizer, model_card(run))


def save_snapshot(run: Run, lm: PreTrainedModel, tokenizer: Tokenizer, temperature: float) -> None:
    """The policy after this step. One that a kill has left ahead of the checkpoint goes, like that step's logs."""

    def write() -> None:
        files.remove(folder := run.dir / "snapshots" / f"update-{run.step + 1}")
        folder.parent.mkdir(exist_ok=True)
        model = copy.deepcopy(lm) if run.args.lora_rank else lm  # merging the adapters would end their training
        write_language_model(run, folder, model, tokenizer, temperature)

    run.on_main(write)


def save_language_model(run: Run, lm: PreTrainedModel, tokenizer: Tokenizer, temperature: float = 1.0) -> None:
    run.on_main(lambda: write_adapter(run, lm, "CAUSAL_LM"))
    run.on_main(lambda: write_language_model(run, run.model_dir, lm, tokenizer, temperature))
    say(f"The model is in {run.model_dir}. To load it:")
    say(f"    transformers.AutoModelForCausalLM.from_pretrained({str(run.model_dir)!r})")


def save_reward_model(run: Run, body: PreTrainedModel, tokenizer: Tokenizer, head: torch.Tensor, offset: float) -> None:
    labels = public_name(source := absolute(run.args.label_dataset))
    entries = {"score_offset": offset, "label_dataset": labels, "label_source": source if source == labels else None}
    entries |= {name: run.config[name] for name in ("rename_fields", "text_format")}
    run.on_main(lambda: write_adapter(run, body, "SEQ_CLS", head))
    merge_adapters(body)
    usage = "Its score is its logit plus config.score_offset."
    run.on_main(lambda: write_reward_model(run.model_dir, body, head, tokenizer, entries, model_card(run, usage)))
    say(f"The reward model is in {run.model_dir}. {usage} To load it:")
    say(f"    transformers.AutoModelForSequenceClassification.from_pretrained({str(run.model_dir)!r})")


@torch.no_grad()
def write_reward_model(
    folder: Path,
    transformer: PreTrainedModel,
    weight: torch.Tensor,
    tokenizer: Tokenizer,
    entries: dict[str, Any],
    card: str = "",
) -> None:
    """A one-class classifier. Those have no bias, so `entries` puts it in the config, as `score_offset`."""
    config = copy.deepcopy(transformer.config)
    tokenizer = copy.deepcopy(tokenizer)
    config.update({"num_labels": 1, **entries})
    with torch.device("cpu"):
        classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        classifier.base_model.load_state_dict(transformer.state_dict())
        classifier.score.weight.copy_(weight)
        # The library scores the last token that is not padding. Padding gets a token of its own,
        # or a response that ends in end-of-text would be scored one token early.
        tokenizer.add_special_tokens({"pad_token": "<|reward_padding|>"})
        tokenizer.padding_side = "right"
        tokenizer.split_special_tokens = not entries.get("text_format", {}).get("special_tokens")
        # The library saves only those settings that the tokenizer was made with.
        tokenizer.init_kwargs.update(padding_side="right", split_special_tokens=tokenizer.split_special_tokens)
        if len(tokenizer) > config.vocab_size:
            classifier.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            classifier.get_input_embeddings().weight[tokenizer.pad_token_id] = 0
    classifier.config.pad_token_id = tokenizer.pad_token_id
    write_model(folder, classifier, tokenizer, card)


ORIGINS = ("base_model", "initial_policy", "dataset", "trained_model", "function", "env_id")


def section(title: str, values: dict[str, Any]) -> str:
    """As JSON, in which no name of the user's can be taken for Markdown."""
    return f"\n## {title}\n\n```json\n{json.dumps(values, indent=2)}\n```\n"


def model_card(run: Run, usage: str = "") -> str:
    """README.md, which the Hugging Face hub shows for the model."""
    options = public_options(flatten(as_dict(run.args)))
    last = (read_metrics(run.dir) or [{}])[-1]
    origins = {name: x for name, x in public_options(flatten(run.config)).items() if x and name.endswith(ORIGINS)}
    origins = {name: x for name, x in origins.items() if not name.startswith(("fingerprints.", "code.", "commits."))}
    base = run.config.get("base_model")
    is_on_hub = base and not is_local(bundled(base))
    header = ModelCardData(base_model=base if is_on_hub else None, tags=["rlhf"])
    return (
        f"---\n{header.to_yaml()}\n---\n\n# A model from the {run.stage} stage\n\n"
        f"Trained with lm-human-preference-details. {usage}".rstrip()
        + "\n"
        + section("Base and data", origins)
        + section("Figures of the last step", {name: last[name] for name in ("step", *HEADLINES) if name in last})
        + section("Settings", {name: x for name, x in options.items() if name not in origins})
        + section("Versions", run.config["versions"])
    )
