"""A loaded model, and what is known of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from .repository import Repository

Library = Literal["transformers", "diffusers", "timm", "torchvision", "user"]
Weights = Literal["trained", "random", "none"]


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
    repository: Repository | None = None  # where its tokenizer and preprocessors are
    example_given: bool = False  # by the user, so its sizes win over those of the model's preprocessing
    missing: list[str] = field(default_factory=list)  # tensors that its files lack
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warnings_about_weights(self) -> list[str]:
        """Its warnings, for a use in which the weights' values matter."""
        if self.weights != "random" or self.missing:
            return self.warnings
        random = f"{self.name} has random weights, so the result means little. Add --pretrained or --checkpoint."
        return [*self.warnings, random]
