"""The user's own weights."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.errors import brief, listed

from .already_quantized import Decoded, coded_weights
from .repository import Repository
from .saved_names import conversions
from .shards import InMemory, SavedTensors, Shards

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.\w+$)")


def load_checkpoint(model: nn.Module, path: Path, allow_pickle: bool) -> list[str]:
    """All of the model's weights must be there, a tied one under any of its names. Returns warnings."""
    saved = read_weights(_files(Path(path)), allow_pickle)
    own = model.state_dict(keep_vars=True)
    # A model may keep codes of its own, and then they are its weights.
    coded = [name for name in coded_weights(saved) if name not in own or own[name].dtype != saved.outline[name].dtype]
    if coded:
        saved = Decoded(saved, path)
    state = {name: saved.read(name) for name in saved.outline}
    for prefix in ("module.", "_orig_mod."):  # left by data-parallel and compile wrappers
        state = {key if key in own else key.removeprefix(prefix): tensor for key, tensor in state.items()}
    if hasattr(model, "base_model_prefix") and not state.keys() <= own.keys():
        state = _as_transformers_reads_it(model, state)
    loaded = {id(own[key]) for key in state if key in own}
    faults = {
        "missing": [k for k, t in own.items() if id(t) not in loaded and not k.endswith("num_batches_tracked")],
        "not in the model": [key for key in state if key not in own],
        "of another shape": [key for key in state if key in own and state[key].shape != own[key].shape],
    }
    if found := "; ".join(f"{fault}: {listed(keys, 3)}" for fault, keys in faults.items() if keys):
        raise QuantplanError(f"{path} does not fit the model ({found}). Build the model that it was saved from.")
    model.load_state_dict(state, strict=False)
    return (
        [f"{path} is already quantized. Its weights were decoded, so errors are measured from those."] if coded else []
    )


def read_weights(paths: Sequence[Path], allow_pickle: bool) -> SavedTensors:
    if all(path.suffix == ".safetensors" for path in paths):
        return Shards(paths)
    return InMemory({name: tensor for path in paths for name, tensor in _state_dict(path, allow_pickle).items()})


def _files(path: Path) -> list[Path]:
    """A sharded checkpoint is named by its index, by any of its shards, or by its folder."""
    if not path.exists():
        raise QuantplanError(f"There is no checkpoint file {path}. Check the path.")
    if path.is_dir():
        for pattern in ("*.safetensors.index.json", "*.safetensors", "*.index.json", "*model.bin"):
            if len(found := list(path.glob(pattern))) == 1:
                return _files(found[0])
        raise QuantplanError(f"Cannot tell which weights in {path} are meant. Give their file, or their index.")
    index = path.with_name(_SHARD_NUMBER.sub("", path.name) + ".index.json")
    is_shard = _SHARD_NUMBER.search(path.name) and index.is_file()
    return Repository(str(path.parent)).weight_files(index.name if is_shard else path.name) or [path]


def _state_dict(path: Path, allow_pickle: bool) -> Mapping[str, Tensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        raise QuantplanError(
            f"Cannot read {path} ({brief(error)[:80]}). Give safetensors or a saved state_dict. "
            "If it holds Python objects and you trust it, add --allow-pickle."
        ) from error
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise QuantplanError(f"{path} holds a {type(state).__name__}. Save the model's state_dict() instead.")
    if others := [str(key) for key, value in state.items() if not isinstance(value, Tensor) or value.is_quantized]:
        raise QuantplanError(f"{path} holds more than plain tensors ({listed(others, 3)}). Save a float state_dict().")
    return state


def _as_transformers_reads_it(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`save_pretrained` writes some tensors under other names, or in other pieces, than the model holds them."""
    converted = dict(state)
    for conversion in conversions(model, state):
        converted |= conversion.apply(model, converted.pop)
    return converted
