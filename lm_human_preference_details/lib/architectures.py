"""Models that cannot serve, and rows that are too long for them."""

import inspect
import re

import torch
import transformers
from transformers import DynamicCache, PretrainedConfig, PreTrainedModel

from lm_human_preference_details.lib.data import Tokenizer
from lm_human_preference_details.lib.messages import UserError, first_line

SUPPORTED = "Use a causal language model that takes position_ids and a 4D mask, such as GPT-2, GPT-NeoX or Llama."


def check_base_model(config: PretrainedConfig, name: str) -> None:
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = type(config)
    text = config.get_text_config()
    layers = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    if any(re.search("mamba|linear|recurrent", layer) for layer in layers):
        raise UserError(f"--base-model {name} has recurrent layers, which ignore the masks. {SUPPORTED}")
    stock = kind in causal and kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    plain = stock and hasattr(config, "vocab_size") and not config.is_encoder_decoder
    if not plain or "position_ids" not in inspect.signature(causal[kind].forward).parameters:  # type: ignore
        raise UserError(f"--base-model {name} is a {config.model_type} model, which is not supported. {SUPPORTED}")
    for setting, neutral in {"final_logit_softcapping": 0, "logit_scale": 1, "logits_scaling": 1}.items():
        if getattr(config, setting, None) not in (None, neutral):
            raise UserError(f"--base-model {name} soft-caps or scales its logits ({setting}), which is not supported.")


def check_not_quantised(config: PretrainedConfig, name: str) -> None:
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is stored quantised, and such weights cannot be trained. Give the unquantised model.")


def check_reward_head(config: PretrainedConfig) -> None:
    with torch.device("meta"):
        head = getattr(transformers.AutoModelForSequenceClassification.from_config(config), "score", None)
    if not isinstance(head, torch.nn.Linear):
        raise UserError(
            f"a {config.model_type} classifier has no linear `score` to save a reward model in. {SUPPORTED}"
        )


def check_same_tokens(
    config: PretrainedConfig, tokenizer: Tokenizer, base: PretrainedConfig, base_tokenizer: Tokenizer
) -> None:
    if config.vocab_size != base.vocab_size or tokenizer.get_vocab() != base_tokenizer.get_vocab():
        raise UserError(
            f"{config.name_or_path} has another vocabulary than {base.name_or_path}: there is no KL from it."
        )


@torch.no_grad()
def check_attention(lm: PreTrainedModel, name: str) -> None:
    """Call the model as the trainers do, with a masked token, our own positions and a cache: are its logits its own?"""
    tokens = torch.tensor([[4, 1, 2, 3]], device=lm.device)
    positions = torch.tensor([[0, 0, 1, 2]], device=lm.device)
    hidden = torch.tensor([[0, 1, 1, 1], [1, 0, 1, 1], [1, 0, 0, 1], [1, 0, 0, 0]], device=lm.device)
    mask = (hidden * torch.finfo(lm.dtype).min)[None, None]
    try:
        expected = lm(input_ids=tokens[:, 1:]).logits
        cache = DynamicCache()
        states = [
            lm.base_model(
                input_ids=tokens[:, new], position_ids=positions[:, new], attention_mask=mask[:, :, new, : new.stop],
                cache=cache, use_cache=True,
            ).last_hidden_state
            for new in (slice(0, 3), slice(3, 4))
        ]  # fmt: skip
        logits = lm.get_output_embeddings()(torch.cat(states, 1)[:, 1:])
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise UserError(f"--base-model {name} is not supported ({first_line(error)}). {SUPPORTED}") from None
    if not expected.isfinite().all():
        raise UserError(f"--base-model {name} gives NaN or infinite logits: its weights are damaged.")
    if (logits - expected).abs().max() > 2e-3 * expected.abs().max():  # loose enough for TF32
        raise UserError(
            f"--base-model {name} gives other logits with our padding and positions than without. {SUPPORTED}"
        )


def bfloat16_error(lm: PreTrainedModel, tokens: torch.Tensor) -> float:
    """Of a gradient under mixed precision, as a share of float32's. Only norms and biases, to save memory."""

    def gradient(is_mixed: bool) -> torch.Tensor:
        with torch.autocast(lm.device.type, torch.bfloat16, is_mixed):
            hidden = lm.base_model(tokens[None, :-1]).last_hidden_state[0]
        loss = torch.nn.functional.cross_entropy(lm.get_output_embeddings()(hidden.float()), tokens[1:])
        return torch.cat(torch.autograd.grad(loss, [x for x in lm.base_model.parameters() if x.ndim == 1]))

    with torch.enable_grad():
        return (torch.dist(gradient(True), exact := gradient(False)) / exact.norm()).item()


def context_length(config: PretrainedConfig) -> int | None:
    """A sliding window is a limit too, as our mask would attend beyond it. Past its own, LongRoPE changes all rows."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window", "window_size")]
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits += [rope.get("original_max_position_embeddings"), getattr(config, "original_max_position_embeddings", 0)]
    return min((limit for limit in limits if limit), default=None)


def check_context(config: PretrainedConfig, length: int, extra: int = 0) -> None:
    """`length` tokens of query and response, and `extra` around them, must fit in one row."""
    if (limit := context_length(config)) and length + extra > limit:
        raise UserError(
            f"a query, its response and what surrounds them come to {length + extra} tokens, and {config.name_or_path} "
            f"reads {limit}. --task.query-length and --task.response-length must add up to {limit - extra} or less."
        )
