"""checkpoint/: the last complete state of a run.

state.json names the file of tensors and holds a checksum. It is replaced in one step, after the new tensors are on
disk and before the old ones are deleted, so there is a whole checkpoint at every moment.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from lm_human_preference_details.lib.messages import UserError
from lm_human_preference_details.lib.runs import files
from lm_human_preference_details.lib.runs.config import FORMAT_VERSION, check_version

NOTHING_SAVED = {"format_version": 1, "steps_done": 0}


def checksum(tensors: Path, state: dict[str, Any]) -> str:
    with tensors.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(state, sort_keys=True).encode())
    return digest.hexdigest()


def saved_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Beside adapters, the frozen weights are those of the base model, which config.json has the fingerprint of."""
    has_adapters = any(".lora_" in name for name, _ in model.named_parameters())
    return {name: each for name, each in model.named_parameters() if each.requires_grad or not has_adapters}


def save(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """`state` has `steps_done`, and whatever else the run needs that JSON can hold."""
    tensors = {}
    for name, parameter in saved_parameters(model).items():
        tensors[f"model/{name}"] = parameter.detach().contiguous()
        tensors |= {
            f"optimizer/{name}/{key}": value.contiguous() for key, value in optimizer.state.get(parameter, {}).items()
        }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError("the weights are NaN or infinite, so the run has stopped; its last checkpoint is untouched.")
    path = folder / f"step-{state['steps_done']}.safetensors"
    state = {"format_version": FORMAT_VERSION, "tensors": path.name, **state}
    folder.mkdir(exist_ok=True)
    if not (folder / "state.json").exists():  # so that tensors without a state.json always mean damage
        files.write_json(folder / "state.json", NOTHING_SAVED)
    with files.atomic(path) as partial:
        save_file(tensors, partial)
    files.write_json(folder / "state.json", state | {"sha256": checksum(path, state)})
    for old in [*folder.glob("step-*.safetensors"), *folder.glob(".*.partial"), *folder.glob(".tmp*")]:
        if old != path:
            files.remove(old)


def read_state(folder: Path) -> dict[str, Any] | None:
    """The state of the checkpoint, once all of it has been found intact; None if no save was ever completed."""
    path = folder / "state.json"
    if not path.exists() and not any(folder.glob("step-*.safetensors")):
        return None
    state = files.read_json(path)
    if state == NOTHING_SAVED:
        return None
    check_version(path, state)
    expected = state.pop("sha256", None)
    tensors = folder / Path(str(state.get("tensors"))).name
    if not tensors.is_file():
        raise files.damaged(tensors, "state.json names it")
    if checksum(tensors, state) != expected:
        raise files.damaged(folder, f"{tensors.name} and state.json do not match their checksum")
    return state


@torch.no_grad()
def restore(folder: Path, state: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    moments: dict[str, dict[str, torch.Tensor]] = {}
    if not (folder / state["tensors"]).exists():
        raise UserError(f"this machine cannot see {folder}. To continue a run, all machines must share its folder.")
    with safe_open(folder / state["tensors"], "pt") as file:
        stored = file.keys()
        for name, parameter in saved_parameters(model).items():
            if f"model/{name}" not in stored or file.get_slice(f"model/{name}").get_shape() != list(parameter.shape):
                raise UserError(f"{folder} does not fit the model: it has no {name} of shape {list(parameter.shape)}.")
            parameter.copy_(file.get_tensor(f"model/{name}"))
        for key in stored:
            if key.startswith("optimizer/"):
                _, name, entry = key.split("/")
                moments.setdefault(name, {})[entry] = file.get_tensor(key).clone()
    names = {parameter: name for name, parameter in model.named_parameters()}
    in_order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    entries = {index: moments[name] for index, name in enumerate(in_order) if name in moments}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": entries})
