"""Files of tensors that are written once and carry their own version and checksum."""

import hashlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lm_human_preference_details.messages import first_line
from lm_human_preference_details.runs import files
from lm_human_preference_details.runs.config import FORMAT_VERSION, check_version


def checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    path.parent.mkdir(exist_ok=True)
    with files.atomic(path) as partial:
        save_file(tensors, partial, {"format_version": str(FORMAT_VERSION), "sha256": checksum(tensors)})


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
        check_version(path, {"format_version": int(metadata["format_version"])})
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise files.damaged(path, first_line(error)) from None
    if checksum(tensors) != metadata.get("sha256"):
        raise files.damaged(path, "it does not match its checksum")
    return tensors
