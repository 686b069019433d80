"""How many rows fit in a device's memory at once."""

import torch
from transformers import (
    PretrainedConfig,
)

from lm_human_preference_details.lib.protocols import MicroBatches


def fit_micro_batch(config: PretrainedConfig, tokens: int, logits: int, device: torch.device) -> int:
    """How many rows of `tokens` tokens, of which `logits` need logits, to train on at once."""
    width = config.hidden_size
    layers = config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None)  # GPT-2's config has none
    kept, weights = (16 * width + 4 * inner, 4 * width + 3 * inner) if inner else (18 * width, 12 * width)
    row_bytes = 4 * (layers * kept * tokens + 4 * logits * config.vocab_size)  # what a backward pass keeps
    if device.type != "cuda":
        return max(1, min(128, int(0.65e9 // row_bytes)))  # on a CPU, more rows cost memory and gain no speed
    model_bytes = 24 * (layers * weights + config.vocab_size) * width  # 3 models, gradients and Adam
    return max(1, int(0.75 * (torch.cuda.get_device_properties(device).total_memory - model_bytes) // row_bytes))


def micro_batch_sizes(given: MicroBatches, fitting: int) -> dict[str, int]:
    """The two options, each as it was given, or else from the size that fits."""
    size = given.micro_batch_size or fitting
    return {"micro_batch_size": size, "sampling_micro_batch_size": given.sampling_micro_batch_size or 4 * size}
