"""model/: a finished model as a Hugging Face folder, which loads without this package."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from lm_human_preference_details.runs import files, tensors
from lm_human_preference_details.runs.config import FORMAT_VERSION


def write_weights(folder: Path, model: torch.nn.Module) -> None:
    """For a network that is not Hugging Face's: its state_dict."""
    with files.atomic(folder) as partial:
        tensors.write_tensors(partial / "model.safetensors", model.state_dict())


def write_model(folder: Path, model: Any, tokenizer: Any) -> None:
    model.config.format_version = FORMAT_VERSION
    disable_progress_bar()
    with files.atomic(folder) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def write_language_model(folder: Path, lm: Any, tokenizer: Any, temperature: float) -> None:
    """Its generation settings are those it was trained under, not the base model's."""
    ids = {name: getattr(lm.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    lm.generation_config = GenerationConfig(do_sample=True, temperature=temperature, top_k=0, **ids)
    write_model(folder, lm, tokenizer)


@torch.no_grad()
def write_reward_model(
    folder: Path, transformer: Any, weight: torch.Tensor, tokenizer: Any, entries: dict[str, Any]
) -> None:
    """A one-class classifier. Those have no bias, so `entries` puts it in the config, as `score_offset`."""
    config, tokenizer = copy.deepcopy(transformer.config), copy.deepcopy(tokenizer)
    config.update({"num_labels": 1, **entries})
    with torch.device("cpu"):
        classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        classifier.base_model.load_state_dict(transformer.state_dict())
        classifier.score.weight.copy_(weight)
        # The library scores the last token that is not padding. Padding gets a token of its own,
        # or a response that ends in end-of-text would be scored one token early.
        tokenizer.add_special_tokens({"pad_token": "<|reward_padding|>"})
        tokenizer.padding_side, tokenizer.split_special_tokens = "right", True
        if len(tokenizer) > config.vocab_size:
            classifier.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            classifier.get_input_embeddings().weight[tokenizer.pad_token_id] = 0
    classifier.config.pad_token_id = tokenizer.pad_token_id
    write_model(folder, classifier, tokenizer)
