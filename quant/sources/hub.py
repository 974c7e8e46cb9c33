"""Hugging Face models, by id or folder."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from analyzer import QuantplanError
from analyzer.errors import brief

from ..files import read_text
from .lazy import LazyWeights, Unread
from .shards import Shards

_MAX_CONFIG_BYTES = 16 * 2**20
_NAMES = "Give a Hugging Face id or folder, torchvision:NAME, timm:NAME, file.py:factory or a TorchScript file."


def read_config(name: str) -> dict[str, Any]:
    try:
        path = _file(name, "config.json")
    except Exception as error:
        raise QuantplanError(f"Cannot find the model {name!r} ({type(error).__name__}). {_NAMES}") from error
    try:
        settings = json.loads(read_text(path, _MAX_CONFIG_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise QuantplanError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from error
    if not isinstance(settings, dict):
        raise QuantplanError(f"{path} is not a model's config. {_NAMES}")
    return settings


def require_safetensors(name: str) -> None:
    with _loading(name):
        if not os.path.isfile(_file(name, "model.safetensors")):
            raise FileNotFoundError("model.safetensors")


def with_weights(name: str, trust_remote_code: bool, allow_pickle: bool) -> tuple[nn.Module, bool]:
    """The model, and whether the files held all of its weights."""
    with _loading(name):
        config = _config(name, trust_remote_code)
        model, report = model_class(config).from_pretrained(
            name,
            config=config,
            use_safetensors=None if allow_pickle else True,
            trust_remote_code=trust_remote_code,
            use_kernels=False,  # they are code from the hub
            output_loading_info=True,
        )
    return model, not report["missing_keys"]


def lazily(name: str, trust_remote_code: bool) -> tuple[nn.Module, bool, Callable[[str], Tensor]] | None:
    """As `with_weights`, but with the parameters on the meta device, and a function that reads one by name.

    None if the weights are anything but plain safetensors.
    """
    from transformers import GenerationConfig

    with _loading(name):
        config = _config(name, trust_remote_code)
        special = ("quantization_config", "transformers_weights", "extra_files")
        if any(getattr(config, key, None) for key in special) or _found(name, "adapter_config.json"):
            return None
        if not (paths := _safetensors_files(name)):
            return None
        shards = Shards(paths)
        model, report = model_class(config).from_pretrained(
            None,
            config=config,
            state_dict={key: Unread(outline) for key, outline in shards.outline.items()},
            trust_remote_code=trust_remote_code,
            use_kernels=False,  # they are code from the hub
            output_loading_info=True,
        )
        model.name_or_path = model.config.name_or_path = name
        if model.can_generate():
            saved = _found(name, "generation_config.json")
            model.generation_config = (
                GenerationConfig.from_pretrained(saved.parent)
                if saved
                else GenerationConfig.from_dict(read_config(name), _from_model_config=True)
            )
        return model, not report["missing_keys"], LazyWeights(model, shards).read


def _safetensors_files(name: str) -> list[Path]:
    if single := _found(name, "model.safetensors"):
        return [single]
    if index := _found(name, "model.safetensors.index.json"):
        shards = set(json.loads(read_text(index, 4 * _MAX_CONFIG_BYTES))["weight_map"].values())
        return [Path(_file(name, shard)) for shard in sorted(shards)]
    return []


def _found(name: str, filename: str) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(_file(name, filename))
    except EntryNotFoundError:
        return None
    return path if path.is_file() else None


def from_config(name: str, trust_remote_code: bool, device: str) -> nn.Module:
    with _loading(name):
        config = _config(name, trust_remote_code)
        cls = model_class(config)
        with torch.device(device), _RealNumbers():
            if hasattr(cls, "from_config"):
                return cls.from_config(config, trust_remote_code=trust_remote_code)
            return cls._from_config(config)


class _RealNumbers(TorchFunctionMode):
    """Some models keep a stride or a length in a tensor. On the meta device it would have no value."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_number = func is torch.tensor and args and isinstance(args[0], int | float)
        return func(*args, **(kwargs or {}) | ({"device": "cpu"} if is_number else {}))


def model_class(config: Any) -> Any:
    """The class that the config names, or else the one that people use such a model through."""
    import transformers

    for architecture in config.architectures or ():
        if type(config).__module__.startswith("transformers.") and hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    # Encoders such as BERT have a causal variant that nobody means.
    causal = () if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else ("CausalLM",)
    for task in ("ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", *causal):
        auto = getattr(transformers, f"AutoModelFor{task}")
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    return transformers.AutoModel


def _config(name: str, trust_remote_code: bool) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    settings = read_config(name)
    if settings.get("model_type") in CONFIG_MAPPING and not trust_remote_code:
        # From our own reading of the file, which takes any encoding.
        text = json.dumps(settings).replace('{"__float__": "Infinity"}', "Infinity")
        return CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(text), name_or_path=name)
    if "auto_map" in settings and not trust_remote_code:
        raise QuantplanError(f"{name} is built by code from its repository. If you trust it, add --trust-remote-code.")
    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def _file(name: str, filename: str) -> str:
    from huggingface_hub import hf_hub_download

    return os.path.join(name, filename) if os.path.isdir(name) else hf_hub_download(name, filename)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except QuantplanError:
        raise
    except Exception as error:
        if "safetensors" in str(error):
            cure = "To plan from the config alone, add --no-weights. To read .bin weights, add --allow-pickle."
        else:
            cure = "Check its config.json, or upgrade transformers."
        raise QuantplanError(f"Cannot load {name} ({brief(error)}). {cure}") from error
