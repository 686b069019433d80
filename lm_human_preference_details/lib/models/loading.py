"""A name -> a model or a tokenizer. No remote code runs, and no pickle is read."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from lm_human_preference_details.lib import architectures
from lm_human_preference_details.lib.data import Tokenizer, encode, hub
from lm_human_preference_details.lib.data.sources import bundled
from lm_human_preference_details.lib.messages import UserError, first_line, optional

HEADS = ["score", "classifier", "pre_classifier", "classification_head"]  # what transformers calls them
PROBE = "the rain had stopped by morning, and we walked down to the harbour to see whether the boats had come in."
SAVE = ".save_pretrained(FOLDER)"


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
        hub.check_rate_limit(name, error)
        raise UserError(
            f"could not load the model {name!r} ({first_line(error)}). Give a hub id, or a local folder "
            "with config.json, safetensors weights and a tokenizer, such as a run's policy/model."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


@hub.once
def stock_config(name: str) -> PretrainedConfig:
    return AutoConfig.from_pretrained(name, revision=hub.revision(name), trust_remote_code=False)


@hub.once
def stock_tokenizer(name: str) -> Tokenizer:
    return AutoTokenizer.from_pretrained(name, revision=hub.revision(name), trust_remote_code=False)


def load_config(name: str) -> PretrainedConfig:
    with loading(name):
        if name.startswith("~"):
            raise FileNotFoundError("the shell left its ~ as it is; write the path out")
        if (
            name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).parent == Path("runs")
        ) and not os.path.isdir(name):
            raise FileNotFoundError("no such folder")
        if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
            merge = f"peft.AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload()"
            raise UserError(
                f"{name} holds a LoRA adapter. Merge it into a new folder, and add the tokenizer: {merge}{SAVE}"
            )
        if any(Path(name).glob("pytorch_model*.bin")) and not any(Path(name).glob("*.safetensors")):
            convert = f"transformers.AutoModelForCausalLM.from_pretrained({name!r})"
            raise UserError(
                f"{name} holds pickled weights. If you trust them, convert them to safetensors: {convert}{SAVE}"
            )
        return deepcopy(stock_config(bundled(name)))


def load_tokenizer(name: str) -> Tokenizer:
    with loading(name):
        tokenizer = stock_tokenizer(bundled(name))
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what the library makes of a folder that has none
            raise FileNotFoundError("it has no tokenizer")
    return tokenizer


def load_base_model_parts(name: str, is_trained: bool = True) -> tuple[PretrainedConfig, Tokenizer]:
    """The config and tokenizer of a base model, as far as they can be judged without its weights."""
    config = load_config(name)
    architectures.check_base_model(config, name)
    if is_trained:
        architectures.check_not_quantised(config, name)
    tokenizer = load_tokenizer(name)
    if len(tokenizer) > config.vocab_size:
        raise UserError(
            f"--base-model {name}: its tokenizer has {len(tokenizer)} tokens, the model only {config.vocab_size}."
        )
    return config, tokenizer


def storage(dtype: str) -> dict[str, Any]:
    """How `from_pretrained` is to hold the weights. With int8 or int4, the head and embeddings stay in float32."""
    if dtype not in ("int8", "int4"):
        return {"dtype": dtype}
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # or each product reports a cast
    optional("bitsandbytes", "quantise")
    config = BitsAndBytesConfig(
        load_in_8bit=dtype == "int8",
        load_in_4bit=dtype == "int4",
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=HEADS,
    )
    return {"dtype": "float32", "quantization_config": config, "device_map": PartialState().device}


def load_pretrained(kind: Any, name: str, dtype: str = "float32") -> PreTrainedModel:
    """`kind` is an Auto class. The dtype is ours to choose, whichever the weights were stored in."""
    load_config(name)
    with loading(name):
        model, report = kind.from_pretrained(
            bundled(name),
            revision=hub.revision(bundled(name)),
            **storage(dtype),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} has no weights for {', '.join(missing[:3])}: it is not a trained {type(model).__name__}."
        )
    if kind is AutoModelForCausalLM and dtype == "float32":
        architectures.check_attention(model.eval(), name)
        if os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16":
            check_rounding(model, name)
    return model


def check_rounding(lm: PreTrainedModel, name: str) -> None:
    tokens = encode(load_tokenizer(name), [PROBE])[0][: architectures.context_length(lm.config)]
    if len(tokens) > 1 and not (error := architectures.bfloat16_error(lm, torch.tensor(tokens))) < 0.25:
        raise UserError(
            f"under bf16 the gradient of {name} is wrong by {error:.0%}. "
            "Train it in float32: launch with --mixed_precision no."
        )


def add_adapters(lm: Any, rank: int, seed: int) -> PreTrainedModel:
    """Freeze `lm`, and give each linear layer a low-rank term to train. Returns a view of `lm` without them."""
    without = deepcopy(lm, {id(weight): weight for weight in lm.parameters()})
    peft = optional("peft", "lora")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in lm.modules())  # as GPT-2 stores its weights
    peft.inject_adapter_in_model(config, lm).eval()
    return without
