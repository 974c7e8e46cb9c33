"""The user's own weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer import QuantplanError
from analyzer.errors import brief
from analyzer.passes.blind_spots import listed


def load_checkpoint(model: nn.Module, path: Path, allow_pickle: bool) -> None:
    """All of the model's weights must be in the file. A tied one may be there under any of its names."""
    state = _read(path, allow_pickle)
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise QuantplanError(f"{path} holds a {type(state).__name__}. Save the model's state_dict() instead.")
    own = model.state_dict(keep_vars=True)
    for prefix in ("module.", "_orig_mod."):  # left by data-parallel and compile wrappers
        state = {key if key in own else key.removeprefix(prefix): tensor for key, tensor in state.items()}
    loaded = {id(own[key]) for key in state if key in own}
    faults = {
        "missing": [k for k, t in own.items() if id(t) not in loaded and not k.endswith("num_batches_tracked")],
        "not in the model": [key for key in state if key not in own],
        "of another shape": [key for key in state if key in own and state[key].shape != own[key].shape],
    }
    if found := "; ".join(f"{fault}: {listed(keys, 3)}" for fault, keys in faults.items() if keys):
        raise QuantplanError(
            f"{path} does not fit the model ({found}). Build the model that it was saved from. "
            "If `save_pretrained` wrote it, give its folder as MODEL instead."
        )
    model.load_state_dict(state, strict=False)


def _read(path: Path, allow_pickle: bool) -> Any:
    from safetensors.torch import load_file

    if not path.is_file():
        raise QuantplanError(f"There is no checkpoint file {path}. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        raise QuantplanError(
            f"Cannot read {path} ({brief(error)[:80]}). Give safetensors or a saved state_dict. "
            "If it holds Python objects and you trust it, add --allow-pickle."
        ) from error
