"""`--json`, which every command takes. A command returns what it reported, as plain data."""

import functools
import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from math import isfinite
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from analyzer.errors import reporting_memory

from ..outputs.declarations import declared_in
from ..outputs.guard import part_of_a_result
from ..outputs.staging import write_text
from .console import warn, warned

Result = Mapping[str, object]  # with "exit_status", if that is not 0
Command = Callable[..., Result | None]

_JSON = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the result here, for scripts.")]


def reporting(command: Command) -> Callable[..., None]:
    """Adds the option, and shows our own warnings as the command's."""
    option = inspect.Parameter("json_file", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_JSON)
    parameters = [*inspect.signature(command).parameters.values(), option]

    @functools.wraps(command)
    def wrapper(json_file: Path | None, **given: object) -> None:
        warned.clear()
        with warnings.catch_warnings(), reporting_memory():
            warnings.filterwarnings("default", module=r"quant\.")
            warnings.showwarning = lambda message, *_: warn(str(message))  # type: ignore[assignment]
            result = command(**given)
        if result is None:  # not the first rank
            return
        if json_file:
            if json_file.name in declared_in(json_file.parent):  # such as a tokenizer's, which came only now
                raise part_of_a_result(json_file)
            write_text(json_file, json.dumps(_finite(result), indent=2, default=str) + "\n")
        if isinstance(status := result.get("exit_status"), int) and status:
            raise Exit(status)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _finite(data: object) -> object:
    """JSON has no infinity, so an unbounded range ends in null."""
    if isinstance(data, Mapping):
        return {key: _finite(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(item) for item in data]
    return None if isinstance(data, float) and not isfinite(data) else data
