"""Load a pretrained model or tokenizer, or say why it cannot serve. No remote code runs, and no pickle is read."""

import hashlib
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from lm_human_preference_details.messages import UserError, first_line

SUPPORTED = "Use a causal language model that takes position_ids and a 4D mask, such as GPT-2, GPT-NeoX or Llama."


@contextmanager
def loading(name: str) -> Iterator[None]:
    """The library's reports and progress bars are off: what matters in them becomes our own message."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # network, JSON, safetensors and shape errors have no common class
        raise UserError(
            f"could not load the model {name!r} ({first_line(error)}). Give a hub id, or a local folder "
            "with config.json, safetensors weights and a tokenizer, such as a run's policy/model."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_config(name: str) -> Any:
    with loading(name):
        if name.startswith("~"):
            raise FileNotFoundError("the shell left its ~ as it is; write the path out")
        if name.startswith(("/", ".")) and not os.path.isdir(name):
            raise FileNotFoundError("no such folder")
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what the library makes of a folder that has none
            raise FileNotFoundError("it has no tokenizer")
    return tokenizer


def load_base_model_parts(name: str) -> tuple[Any, Any]:
    """The config and tokenizer of a base model, as far as they can be judged without its weights."""
    config = load_config(name)
    kinds: Any = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING)
    stock = (
        all(type(config) in kind for kind in kinds) and hasattr(config, "vocab_size") and not config.is_encoder_decoder
    )
    if not stock or "position_ids" not in inspect.signature(kinds[0][type(config)].forward).parameters:
        raise UserError(f"--base-model {name} is a {config.model_type} model, which is not supported. {SUPPORTED}")
    tokenizer = load_tokenizer(name)
    if len(tokenizer) > config.vocab_size:
        raise UserError(
            f"--base-model {name}: its tokenizer has {len(tokenizer)} tokens, the model only {config.vocab_size}."
        )
    return config, tokenizer


def load_classifier_config(name: str) -> Any:
    config = load_config(name)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or []):
        raise UserError(f"{name} is no reward model. Give a run's reward/model folder, or a sequence classifier.")
    if config.num_labels > 2:
        raise UserError(f"{name} has {config.num_labels} classes; a reward needs one output, or two classes.")
    return config


def foreign_tokenizer(name: str, tokenizer: Any) -> Any:
    """The tokenizer of a reward model that must be given text; None for one of ours that reads `tokenizer`'s ids."""
    own = load_tokenizer(name)
    is_ours = hasattr(load_classifier_config(name), "score_offset")
    return None if is_ours and tokenizer.get_vocab().items() <= own.get_vocab().items() else own


def load_pretrained(kind: Any, name: str, dtype: str = "float32") -> Any:
    """`kind` is an Auto class. The dtype is ours to choose, whichever the weights were stored in."""
    load_config(name)
    with loading(name):
        model, report = kind.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} has no weights for {', '.join(missing[:3])}: it is not a trained {type(model).__name__}."
        )
    if kind is AutoModelForCausalLM and dtype == "float32":
        check_attention(model.eval(), name)
    return model


@torch.no_grad()
def check_attention(lm: Any, name: str) -> None:
    """Call the model as the trainers do, with a masked token, our own positions and a cache: are its logits its own?"""
    tokens = torch.tensor([[4, 1, 2, 3]], device=lm.device)
    positions = torch.tensor([[0, 0, 1, 2]], device=lm.device)
    hidden = torch.tensor([[0, 1, 1, 1], [1, 0, 1, 1], [1, 0, 0, 1], [1, 0, 0, 0]], device=lm.device)
    mask = (hidden * torch.finfo(lm.dtype).min)[None, None]
    try:
        expected, cache = lm(input_ids=tokens[:, 1:]).logits, DynamicCache()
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


def context_length(config: Any) -> int | None:
    """A sliding window counts as the limit too: our mask would attend beyond it."""
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window", "window_size"))
    return min((limit for limit in limits if limit), default=None)


def model_fingerprint(name: str) -> str:
    """A hub model is known by its name; a folder, which may be moved or overwritten, by its weights."""
    if not os.path.isdir(name):
        return name
    digest = hashlib.sha256()
    for path in sorted(Path(name).glob("*.safetensors")):
        with loading(name), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
