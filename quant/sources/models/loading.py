"""A model from its name on the command line."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from analyzer import QuantplanError, capture
from analyzer.capture import torchscript
from analyzer.errors import brief, listed, suggest

from ...extras import require
from ..factories import call_factory, is_factory
from . import hub
from .adapters import load_adapter
from .already_quantized import coded_weights, refuse
from .checkpoints import load_checkpoint
from .diffusion import diffusion_example, is_diffusion, load_diffusion
from .examples import example_of
from .peft_models import has_adapters, with_adapters_merged
from .repository import ADAPTER_CONFIG, CONFIGS, Repository, repositories_of
from .shapes import example_from, random_tensor
from .shards import Shards
from .source import Library, Source, Weights


class NamedModel(NamedTuple):
    """A model that is yet to be loaded."""

    name: str
    options: Mapping[str, Any] = {}  # those of `load_model`


def load_model(
    name: str,
    *,
    inputs: Sequence[str] = (),
    pretrained: bool = False,
    checkpoint: Path | None = None,
    no_weights: bool = False,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    revision: str | None = None,
    lazy: bool = False,
    foresee: Callable[[Source], None] | None = None,
) -> Source:
    """With `lazy`, the parameters of a transformers model stay on disk where they can. See `Source.read`.

    `foresee` is shown the model once: if it is from Hugging Face, before its weights are fetched.
    """
    if no_weights and (pretrained or checkpoint):
        raise QuantplanError("--no-weights cannot go with --pretrained or --checkpoint. Drop one.")
    if revision and (":" in name or os.path.exists(name)):
        raise QuantplanError(f"--revision is for a model on the Hugging Face hub, and {name} is none. Drop it.")
    if checkpoint and os.path.isfile(Path(checkpoint, ADAPTER_CONFIG)):
        raise QuantplanError(f"{checkpoint} is an adapter, which names its own base. Give it in place of {name}.")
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
        elif os.path.isfile(name) and Path(name).name not in (*CONFIGS, ADAPTER_CONFIG):
            source = _torchscript(name)
        else:
            name = str(Path(name).parent) if os.path.isfile(name) else name
            weights: Weights = "none" if no_weights else "random" if checkpoint else "trained"
            repository = Repository(name, revision, trust_remote_code, allow_pickle)
            if foresee:
                foresee(_hub(repository, "none", lazy))
            source, foresee = _hub(repository, weights, lazy), None
    if foresee:
        foresee(source)
    if checkpoint:
        source.warnings += load_checkpoint(source.model, checkpoint, allow_pickle)
        source.weights, source.has_own_weights = "trained", True
    if has_adapters(source.model):
        source = with_adapters_merged(source, lazy)
    source.model.eval()
    if example is not None:
        source.example, source.example_given = example, True
    elif source.library == "diffusers":
        source.example = diffusion_example(source.model)
    elif source.example is None:
        source.example, source.example_is_ours = example_of(source), True
    if source.missing:
        _judge_missing(source)
    return source


def source_of(model: nn.Module, example: object = None, lazy: bool = False) -> Source:
    """A model that the user has loaded. Without an example, one is made from its config."""
    is_transformers = hasattr(model, "config") and hasattr(model, "save_pretrained")
    library: Library = "transformers" if is_transformers else "timm" if hasattr(model, "pretrained_cfg") else "user"
    source = Source(type(model).__name__, library, model, example, repositories=repositories_of(model))
    if has_adapters(model):
        source = with_adapters_merged(source, lazy)
    if example is None:
        source.example, source.example_is_ours = example_of(source), True
    return source


def _judge_missing(source: Source) -> None:
    """A parameter that the model never reads, such as one that serves only training, does no harm by its absence."""
    graph = capture(source.model, source.example, "eager")
    idle = {slot.name for value, slots in graph.parameters.items() if not value.users for slot in slots}
    if needed := [name for name in source.missing if name not in idle]:
        source.weights = "random"
        source.warnings.append(f"The files of {source.name} lack {listed(needed)}, so those are untrained.")
    else:
        source.notes.append(f"The files of {source.name} lack {listed(source.missing)}, which the example never reads.")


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
    return Source(name, "user", model, example, repositories=repositories_of(model))


def _torchscript(path: str) -> Source:
    cure = "Name the model (file.py:factory, torchvision:NAME), and give its weights with --checkpoint."
    if path.lower().endswith((".yaml", ".yml")):
        raise QuantplanError(
            f"{path} is no model. Name the model first, and give a plan with --plan or a recipe with -r."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            is_script = any(member.endswith("/constants.pkl") for member in archive.namelist())
        model = torchscript.load(path) if is_script else None
    except (zipfile.BadZipFile, OSError, RuntimeError) as error:
        raise QuantplanError(f"Cannot read {path} as TorchScript ({brief(error)}). {cure}") from error
    if model is None:
        raise QuantplanError(f"{path} is not a TorchScript file. {cure}")
    return Source(path, "user", model)


def _hub(repository: Repository, weights: Weights, lazy: bool) -> Source:
    name = repository.name
    if repository.find(ADAPTER_CONFIG):
        if weights == "random":
            raise QuantplanError(f"{name} has an adapter, which is for its base's own weights. Drop --checkpoint.")
        return load_adapter(repository, weights == "trained", lazy)
    settings = hub.read_config(repository)
    if is_diffusion(settings):
        source = load_diffusion(repository, settings, weights)
    elif "model_type" not in settings and "architecture" in settings:
        source = _timm_repository(repository, weights == "trained")
    elif weights == "trained":
        source = hub.with_weights(repository, lazy)
    else:
        model = hub.from_config(repository, "meta" if weights == "none" else "cpu")
        source = Source(name, "transformers", model, weights=weights)
    source.name, source.repositories = name, (repository,)
    return source


def _timm_repository(repository: Repository, pretrained: bool) -> Source:
    name = repository.name
    if pretrained:
        if paths := repository.weight_files("model.safetensors"):
            if coded := coded_weights(Shards(paths)):
                refuse(name, coded)
        elif not repository.allow_pickle:
            raise repository.no_safetensors()
    if os.path.isdir(name):
        return _timm(f"local-dir:{name}", pretrained)
    return _timm(f"hf-hub:{name}@{repository.revision}" if repository.revision else f"hf-hub:{name}", pretrained)
