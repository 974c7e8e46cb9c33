"""The arguments that several commands take."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .console import warn

if TYPE_CHECKING:
    from ..sources.models import Source

RecipeOption = Annotated[str, Option("-r", "--recipe", help="A built-in recipe's name, or a YAML file.")]
FrontendOption = Annotated[str, Option(metavar="auto|jit|eager", help="How the model's graph is captured.")]
NoWeightsOption = Annotated[bool, Option("--no-weights", help="Build a Hugging Face model from its config alone.")]


@dataclass(frozen=True)
class ModelOptions:
    """MODEL, and the options that say how to load it."""

    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A Hugging Face id or folder, torchvision:NAME, timm:NAME, file.py:factory, "
            "package.module:factory, or a TorchScript file.",
        ),
    ]
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="SHAPE", help="An example input: 1x3x224x224 or input_ids=1x16:int64. Repeatable."),
    ] = None
    pretrained: Annotated[bool, Option("--pretrained", help="Download weights for torchvision: and timm:.")] = False
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Load your own weights.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model repository's code.")] = False
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Read pickled weights, which can run code.")] = False

    def load(self, *, no_weights: bool = False, weights_matter: bool = False, lazy: bool = False) -> "Source":
        from ..sources.models import load_model

        source = load_model(
            self.model,
            inputs=self.inputs or (),
            pretrained=self.pretrained,
            checkpoint=self.checkpoint,
            no_weights=no_weights,
            trust_remote_code=self.trust_remote_code,
            allow_pickle=self.allow_pickle,
            lazy=lazy,
        )
        if weights_matter and source.weights == "random":
            warn(f"{source.name} has random weights, so the result means little. Add --pretrained or --checkpoint.")
        return source


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command MODEL and its options, and passes them to it as one `ModelOptions`, first."""
    model, *loading = inspect.signature(ModelOptions).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (model, *own, *loading)]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(ModelOptions(**{each.name: given.pop(each.name) for each in (model, *loading)}), **given)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
