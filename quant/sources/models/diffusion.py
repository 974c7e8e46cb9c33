"""diffusers models. Of a pipeline, the denoiser is taken: it runs at every step, and so does most of the work."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from analyzer import QuantplanError
from analyzer.errors import listed

from ...extras import require
from .already_quantized import coded_weights, refuse
from .config_examples import first_that_runs
from .repository import Repository, read_json
from .shapes import random_tensor
from .shards import Shards
from .source import Source, Weights

if TYPE_CHECKING:
    from diffusers import ModelMixin

_VARIANTS = (None, "fp16", "bf16")
_MAX_SIDE = 64  # of the example, since larger ones take minutes to run
_SIDE = 16  # where the config names none
_TOKENS = 16  # of the prompt
_TIME_IDS = 6  # the sizes and crop that some models are told


def is_diffusion(settings: Mapping[str, Any]) -> bool:
    return "_class_name" in settings and "model_type" not in settings


def load_diffusion(repository: Repository, settings: Mapping[str, Any], weights: Weights) -> Source:
    notes, part = [], ""
    if not repository.find("config.json"):
        part = _denoiser(repository, settings)
        settings = read_json(repository.require(f"{part}/config.json"))
        notes.append(f"{repository.name} is a pipeline. Taking its {part}; for another part, give that part's folder.")
    cls = _model_class(settings.get("_class_name"))
    if cls is None:
        raise QuantplanError(f"diffusers has no model {settings.get('_class_name')!r}. Upgrade it, or give a factory.")
    with repository.loading("diffusers"):
        if weights == "trained":
            source = _with_weights(cls, repository, part)
        else:
            with torch.device("meta" if weights == "none" else "cpu"):
                source = Source(repository.name, "diffusers", cls.from_config(dict(settings)), weights=weights)
    source.notes += notes
    return source


def _model_class(name: object) -> "type[ModelMixin] | None":
    diffusers = require("diffusers", "diffusers")
    cls = getattr(diffusers, str(name), None)
    return cls if isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin) else None


def _denoiser(repository: Repository, index: Mapping[str, Any]) -> str:
    """The first part that is told the time step, and adds to no other's work as a ControlNet does."""
    parts = {name: entry[1] for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    for name, class_name in parts.items():
        cls = _model_class(class_name)
        takes = inspect.signature(cls.forward).parameters if cls else ()
        if "timestep" in takes and "controlnet_cond" not in takes:
            return name
    raise QuantplanError(f"Cannot tell the denoiser of {repository.name}. Give the folder of one of: {listed(parts)}.")


def _with_weights(cls: "type[ModelMixin]", repository: Repository, part: str) -> Source:
    variant, is_safe = None, False
    for each in _VARIANTS:
        filename = ".".join(filter(None, ("diffusion_pytorch_model", each, "safetensors")))
        if paths := repository.weight_files(f"{part}/{filename}" if part else filename):
            if coded := coded_weights(Shards(paths)):
                refuse(repository.name, coded)
            variant, is_safe = each, True
            break
    if not (is_safe or repository.allow_pickle):
        raise repository.no_safetensors()
    model, report = cls.from_pretrained(
        repository.name,
        subfolder=part or None,
        revision=repository.revision,
        variant=variant,
        use_safetensors=is_safe,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        raise QuantplanError(f"The files of {repository.name} lack {listed(missing)}. Copy or download them again.")
    source = Source(repository.name, "diffusers", model)
    if unused := report["unexpected_keys"]:
        source.warnings.append(f"{cls.__name__} does not use these tensors of {repository.name}: {listed(unused)}.")
    return source


def diffusion_example(model: "ModelMixin") -> dict[str, Any]:
    """From its config and the arguments of its forward. The latent may be an image, patches, a video or a sound."""
    takes = inspect.signature(model.forward).parameters
    channels, size = model.config.get("in_channels") or 4, model.config.get("sample_size")
    side = min(size, _MAX_SIDE) if isinstance(size, int) else _SIDE
    shapes = [(channels, side, side), (side * side, channels), (channels, 1, side, side), (channels, side * side)]
    conditions = {name: value for name, value in _conditions(model, side * side).items() if name in takes}
    latent = next(iter(takes))
    return first_that_runs(model, [{latent: random_tensor(1, *shape), **conditions} for shape in shapes])


def _conditions(model: nn.Module, patches: int) -> dict[str, Any]:
    config: Mapping[str, Any] = model.config  # type: ignore[assignment]

    def setting(*names: str) -> Any:
        return next(filter(None, map(config.get, names)), None)

    made: dict[str, Any] = {
        "timestep": torch.tensor([500]),
        "img_ids": torch.zeros(patches, 3),
        "txt_ids": torch.zeros(_TOKENS, 3),
    }
    text_widths = "encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_dim", "cross_attention_dim"
    if width := setting(*text_widths, "text_embed_dim"):
        made["encoder_hidden_states"] = random_tensor(1, _TOKENS, width if isinstance(width, int) else width[-1])
    if width := setting("pooled_projection_dim"):
        made["pooled_projections"] = random_tensor(1, width)
    if width := setting("time_cond_proj_dim"):
        made["timestep_cond"] = random_tensor(1, width)
    if setting("guidance_embeds"):
        made["guidance"] = torch.tensor([3.5])
    if setting("num_class_embeds", "class_embed_type") or config.get("norm_type") == "ada_norm_zero":
        made["class_labels"] = torch.tensor([0])
    if setting("addition_embed_type") == "text_time":
        width = config["projection_class_embeddings_input_dim"] - _TIME_IDS * config["addition_time_embed_dim"]
        made["added_cond_kwargs"] = {"text_embeds": random_tensor(1, width), "time_ids": torch.ones(1, _TIME_IDS)}
    if getattr(model, "use_additional_conditions", False):
        made["added_cond_kwargs"] = {"resolution": torch.ones(1, 2), "aspect_ratio": torch.ones(1, 1)}
    return made
