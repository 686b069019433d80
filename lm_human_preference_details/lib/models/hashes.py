"""Hashes of a run's models and texts, by which it is continued only with the same ones."""

import hashlib
import os
from pathlib import Path

from lm_human_preference_details.lib.data import Texts
from lm_human_preference_details.lib.data.sources import bundled
from lm_human_preference_details.lib.models.loading import load_config, load_tokenizer, loading


def fingerprints(inputs: dict[str, str | Texts | None]) -> dict[str, str]:
    """For config.json, by the option that names each model or source of texts. "/more" is all else that is read."""
    found: dict[str, str] = {}
    for option, each in inputs.items():
        if each and isinstance(each, str):
            config = load_config(each)
            tokenizer = load_tokenizer(each)
            parts = [tokenizer.chat_template, sorted(tokenizer.get_vocab().items()), tokenizer.eos_token_id]
            parts += [getattr(config, name, None) for name in ("score_offset", "text_format", "eos_token_id")]
            found |= {
                option: model_fingerprint(each),
                f"{option}/more": hashlib.sha256(repr(parts).encode()).hexdigest(),
            }
        elif isinstance(each, Texts):
            found |= {option: each.fingerprint(), f"{option}/more": each.dialogues_fingerprint()}
    return found


def model_fingerprint(name: str) -> str:
    """A folder may be moved or overwritten, so it is known by its weights. A run pins a hub model's commit."""
    name = bundled(name)
    if not os.path.isdir(name):
        return name
    digest = hashlib.sha256()
    for path in sorted(Path(name).glob("*.safetensors")):
        with loading(name), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
