"""The arguments that several commands take."""

import functools
import inspect
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from analyzer import QuantplanError

from .console import note, warn
from .results import Command, Result

if TYPE_CHECKING:
    from ..sources.models.loading import NamedModel
    from ..sources.models.source import Source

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
            help="A Hugging Face id or folder, also of a LoRA adapter, torchvision:NAME, timm:NAME, file.py:factory, "
            "package.module:factory, or a TorchScript file.",
        ),
    ]
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="SHAPE", help="An example input: 1x3x224x224 or input_ids=1x16:int64. Repeatable."),
    ] = None
    pretrained: Annotated[bool, Option("--pretrained", help="Download weights for torchvision: and timm:.")] = False
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Load your own weights, sharded or not.")] = None
    revision: Annotated[str | None, Option(metavar="NAME", help="A branch, tag or commit on the hub.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model repository's code.")] = False
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Read pickled weights, which can run code.")] = False

    @property
    def named(self) -> "NamedModel":
        from ..sources.models.loading import NamedModel

        options = {key: value for key, value in asdict(self).items() if key != "model"}
        return NamedModel(self.model, options | {"inputs": self.inputs or ()})

    def load(self, *, no_weights: bool = False, weights_matter: bool = False) -> "Source":
        from ..sources.models.loading import load_model

        source = load_model(self.model, **self.named.options, no_weights=no_weights)
        for text in source.notes:
            note(text)
        for text in source.warnings_about_weights() if weights_matter else source.warnings:
            warn(text)
        return source


@dataclass(frozen=True)
class DataOptions:
    """DATA, and the options that say how to read it. They are false if there is no DATA."""

    data: Annotated[
        str | None,
        Option(
            "--data",
            metavar="DATA",
            help="A file or folder of text, images, sounds or arrays, a data set on the hub, or file.py:factory.",
        ),
    ] = None
    length: Annotated[int | None, Option(min=1, metavar="N", help="Tokens in a sample of text. Usually 256.")] = None
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="NAME", help="The column of a table that holds the text. Twice for a pair."),
    ] = None
    normalize: Annotated[
        str | None, Option(metavar="HOW", help="What pixels become: imagenet, 0..1, -1..1, or MEAN/DEVIATION.")
    ] = None

    def __post_init__(self) -> None:
        if self.data:
            from ..sources.data.reading import check_data

            check_data(self.data, self.length, self.columns or (), self.normalize)
        elif self.columns:
            raise QuantplanError("--column names a column of DATA. Add --data.")
        elif self.normalize:
            raise QuantplanError("--normalize is for the images of DATA. Add --data.")

    def __bool__(self) -> bool:
        return bool(self.data)

    def read(self, source: "Source", samples: int) -> list[Any]:
        from ..sources.data.reading import read_batches

        assert self.data
        return read_batches(
            self.data,
            source,
            samples,
            length=self.length,
            columns=self.columns or (),
            normalize=self.normalize,
            tell=note,
        )


def takes_model(command: Command) -> Command:
    """Spreads each parameter that is a dataclass, such as `ModelOptions`, into the options that it holds."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [
        member.replace(kind=member.KEYWORD_ONLY)
        for each in own
        for member in (members[each.name].values() if each.name in groups else [each])
    ]
    # How the model is loaded comes last in the help.
    loading = list(inspect.signature(ModelOptions).parameters)[1:]
    parameters.sort(key=lambda each: each.name in loading)

    @functools.wraps(command)
    def wrapper(**given: object) -> Result | None:
        made = {name: group(**{key: given.pop(key) for key in members[name]}) for name, group in groups.items()}
        return command(**made, **given)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
