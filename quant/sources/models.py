"""A model from its name on the command line."""

import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture import torchscript
from analyzer.errors import brief, suggest

from ..extras import require
from . import hub
from .checkpoints import load_checkpoint
from .config_examples import example_for
from .factories import call_factory, is_factory
from .shapes import example_from, random_tensor


@dataclass
class Source:
    """A loaded model, in eval mode.

    If it has `read`, the model's parameters are on the meta device, and `read(name)` gets one from disk.
    """

    name: str
    library: Literal["transformers", "timm", "torchvision", "user"]
    model: nn.Module
    example: Any = None
    weights: Literal["trained", "random", "none"] = "trained"
    read: Callable[[str], Tensor] | None = None


def load_model(
    name: str,
    *,
    inputs: Sequence[str] = (),
    pretrained: bool = False,
    checkpoint: Path | None = None,
    no_weights: bool = False,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    lazy: bool = False,
) -> Source:
    if no_weights and (pretrained or checkpoint):
        raise QuantplanError("--no-weights cannot go with --pretrained or --checkpoint. Drop one.")
    example = example_from(inputs) if inputs else None
    library, _, short_name = name.partition(":")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # random weights route tokens and pick boxes, and a plan must not vary
        if library == "torchvision":
            source = _torchvision(short_name, pretrained)
        elif library == "timm":
            source = _timm(short_name, pretrained)
        elif is_factory(name):
            source = _factory(name)
        elif os.path.isfile(name) and Path(name).name != "config.json":
            source = _torchscript(name)
        else:
            name = str(Path(name).parent) if os.path.isfile(name) else name
            source = _hub(name, no_weights, bool(checkpoint), trust_remote_code, allow_pickle, lazy)
    if checkpoint:
        load_checkpoint(source.model, checkpoint, allow_pickle)
        source.weights = "trained"
    source.model.eval()
    if example is not None:
        source.example = example
    elif source.example is None:
        source.example = example_for(source.model)
    return source


def _torchvision(name: str, pretrained: bool) -> Source:
    models = require("torchvision.models", "torchvision")
    if name.lower() not in models.list_models():
        raise QuantplanError(f"torchvision has no model {name!r}.{suggest(name, models.list_models())}")
    family = models.get_model_builder(name).__module__.split(".")[2]
    # These would download a backbone even when asked for no weights.
    options = {"weights_backbone": None} if family in ("detection", "segmentation") else {}
    try:
        model = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)
    except OSError as error:
        raise QuantplanError(f"Cannot download weights for {name} ({brief(error)}). Use --checkpoint.") from error
    side = getattr(models.get_model_weights(name).DEFAULT.transforms(), "crop_size", [224])[0]
    example = {
        "detection": ([random_tensor(3, side, side).sigmoid()],),
        "video": random_tensor(1, 3, 16, side, side),
        "optical_flow": (random_tensor(1, 3, side, side), random_tensor(1, 3, side, side).flip(3)),
    }.get(family, random_tensor(1, 3, side, side))
    return Source(f"torchvision:{name}", "torchvision", model, example, "trained" if pretrained else "random")


def _timm(name: str, pretrained: bool) -> Source:
    timm = require("timm", "timm")
    if ":" not in name and not timm.is_model(name):
        raise QuantplanError(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    try:
        model = timm.create_model(name, pretrained=pretrained)
    except Exception as error:
        raise QuantplanError(f"timm cannot load {name} ({brief(error)}). Check the name and its tag.") from error
    example = random_tensor(1, *timm.data.resolve_model_data_config(model)["input_size"])
    return Source(f"timm:{name}", "timm", model, example, "trained" if pretrained else "random")


def _factory(name: str) -> Source:
    made = call_factory(name)
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise QuantplanError(f"{name}() returned a {type(model).__name__}. Return a model, or (model, example).")
    return Source(name, "user", model, example)


def _torchscript(path: str) -> Source:
    cure = "Name the model (file.py:factory, torchvision:NAME), and give its weights with --checkpoint."
    try:
        with zipfile.ZipFile(path) as archive:
            is_script = any(member.endswith("/constants.pkl") for member in archive.namelist())
        model = torchscript.load(path) if is_script else None
    except (zipfile.BadZipFile, OSError, RuntimeError) as error:
        raise QuantplanError(f"Cannot read {path} as TorchScript ({brief(error)}). {cure}") from error
    if model is None:
        raise QuantplanError(f"{path} is not a TorchScript file. {cure}")
    return Source(path, "user", model)


def _hub(
    name: str, no_weights: bool, has_checkpoint: bool, trust_remote_code: bool, allow_pickle: bool, lazy: bool
) -> Source:
    settings = hub.read_config(name)
    wanted = not (no_weights or has_checkpoint)
    if "model_type" not in settings and "architecture" in settings:
        if wanted and not allow_pickle:
            hub.require_safetensors(name)
        source = _timm(f"{'local-dir' if os.path.isdir(name) else 'hf-hub'}:{name}", wanted)
        source.name = name
        return source
    if wanted and lazy and (unread := hub.lazily(name, trust_remote_code)):
        model, complete, read = unread
        return Source(name, "transformers", model, weights="trained" if complete else "random", read=read)
    if wanted:
        model, complete = hub.with_weights(name, trust_remote_code, allow_pickle)
        return Source(name, "transformers", model, weights="trained" if complete else "random")
    model = hub.from_config(name, trust_remote_code, "meta" if no_weights else "cpu")
    return Source(name, "transformers", model, weights="none" if no_weights else "random")
