"""A loaded model, and what is known of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from .repository import Repository
from .shards import SavedTensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Library = Literal["transformers", "diffusers", "timm", "torchvision", "user"]
Weights = Literal["trained", "random", "none"]


def generates(model: nn.Module) -> bool:
    """By transformers' convention."""
    return bool(getattr(model, "can_generate", bool)())


def is_decoder_alone(model: "PreTrainedModel") -> bool:
    return generates(model) and not model.config.is_encoder_decoder


@dataclass
class Source:
    """A loaded model, in eval mode.

    If it has `read`, the model's parameters are on the meta device, and `read(name)` gets one from disk.
    """

    name: str
    library: Library
    model: nn.Module
    example: Any = None
    weights: Weights = "trained"
    read: Callable[[str], Tensor] | None = None
    device: torch.device | None = None  # where the user has the weights that `read` gives
    repositories: tuple[Repository, ...] = ()  # where its other files are: an adapter's first, and then its base's
    preprocessors: dict[object, Any] = field(default_factory=dict)  # those that have been loaded
    unloaded: SavedTensors | None = None  # what its checkpoint holds beside the model, if that is known
    weight_files: tuple[Path, ...] = ()  # its checkpoint, if other programs read that as this very model
    packed: dict[str, SavedTensors] = field(default_factory=dict)  # by parameter, the MXFP4 that it was decoded from
    has_own_weights: bool = False  # from --checkpoint, so the published preprocessing may not be theirs
    example_given: bool = False  # by the user, so its sizes win over those of the model's preprocessing
    example_is_ours: bool = False  # made from the config, so the data may have other inputs
    missing: list[str] = field(default_factory=list)  # tensors that its files lack
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warnings_about_weights(self) -> list[str]:
        """Its warnings, for a use in which the weights' values matter."""
        if self.weights != "random" or self.missing:
            return self.warnings
        random = f"{self.name} has random weights, so the result means little. Add --pretrained or --checkpoint."
        return [*self.warnings, random]
