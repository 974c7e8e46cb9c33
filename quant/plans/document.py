"""YAML in and out: limits, duplicate keys, and errors that name the line."""

import re
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from analyzer import QuantplanError
from analyzer.errors import suggest

from ..files import PathLike, read_text

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 20
MAX_ALIASED_NODES = 200_000  # what aliases may expand to, in all

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_Dumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_PASTED_SPACES = re.compile(r"^[ \xa0]*\xa0|(?<=[:,-])\xa0", re.MULTILINE)  # no-break spaces, from a web page
_TEXT = "tag:yaml.org,2002:str"
_MERGE = "tag:yaml.org,2002:merge"

Schema = TypeVar("Schema", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    """A YAML mapping that remembers where its entries were written."""

    name: str
    data: dict[str, Any]
    root: yaml.Node | None = None
    text: str = ""  # as written, with its comments

    def validate(self, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(self.data)
        except ValidationError as error:
            # A misspelt key also makes the right one go missing. The spelling is the cause.
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            location = fault["loc"]
            if fault["type"] == "extra_forbidden":
                key = str(location[-1])
                message = f"unknown key {key!r}.{suggest(key, _keys_at(schema, location[:-1]))}"
            else:
                found = f" (found {fault['input']!r:.60})" if isinstance(fault["input"], str | int | float) else ""
                cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
                if fault["type"] == "model_type":
                    cause = "Input should be a mapping of keys to values"
                path = ".".join(map(str, location))
                message = f"{path}{path and ': '}{cause}{found}{'' if cause.endswith('?') else '.'}"
            raise QuantplanError(f"{self.place(location)}: {message}") from None

    def place(self, location: Sequence[str | int]) -> str:
        """The file, and the line of the entry at this path of keys and indices."""
        node, line = self.root, None
        for step in location:
            if isinstance(node, yaml.MappingNode):
                key, node = next(((k, v) for k, v in node.value if k.value == step), (None, None))
                line = key.start_mark.line if key else line
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                line = node.start_mark.line
        return self.name if line is None else f"{self.name}, line {line + 1}"


def read_document(path: PathLike, max_bytes: int = MAX_BYTES) -> Document:
    return parse_document(read_text(path, max_bytes), str(path))


def parse_document(text: str, name: str) -> Document:
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    try:
        _check_limits(text, name)
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise QuantplanError(f"{name} is empty, or is not a mapping. Write one `key: value` per line.")
        _check_keys(root, name)
        return Document(name, loader.construct_document(root), root, text)
    except QuantplanError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        where = f"{name}, line {mark.line + 1}" if mark else name
        if "nesting depth" in str(problem):  # libyaml's scanner may get there before we do
            raise _too_deep(name) from None
        cure = "Put patterns in quotes, and indent with spaces."
        raise QuantplanError(f"{where}: not valid YAML ({str(problem).splitlines()[0]}). {cure}") from None


def _too_deep(name: str) -> QuantplanError:
    return QuantplanError(f"{name} is nested past the depth limit of {MAX_DEPTH}. Flatten it.")


def _check_limits(text: str, name: str) -> None:
    """Reads events only, so a deep or self-multiplying file costs nothing."""
    sizes: dict[str, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    count = aliased = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in unclosed)
            size = MAX_ALIASED_NODES + 1 if inside_itself else sizes.get(str(event.anchor), 1)
            count, aliased = count + size, aliased + size
            if aliased > MAX_ALIASED_NODES:
                raise QuantplanError(f"{name}: aliases expand past the limit of {MAX_ALIASED_NODES} nodes. Use fewer.")
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            if len(unclosed) > MAX_DEPTH:
                raise _too_deep(name)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            if anchor:
                sizes[anchor] = count - start
        count += 1


def _check_keys(node: yaml.Node, name: str) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, name)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise QuantplanError(f"{name}, line {line}: a key must be plain text. Put it in quotes.")
            if key.value in lines:
                raise QuantplanError(
                    f"{name}, line {line}: duplicate key {key.value!r}, first on line {lines[key.value]}. Keep one."
                )
            lines[key.value] = line
            # Layers have names like 0 and 1.10, which YAML would read as numbers.
            if key.tag != _MERGE:
                key.tag = _TEXT
            if key.value == "match" and isinstance(value, yaml.ScalarNode):
                value.tag = _TEXT
            _check_keys(value, name)


def _keys_at(schema: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    for step in location:
        if field := schema.model_fields.get(str(step)):
            schema = next(_schemas_in(field.annotation), schema)
    return list(schema.model_fields)


def _schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _schemas_in(argument)


class Inline(dict[str, Any]):
    """A mapping that is written on one line."""


class Lines(list[Any]):
    """A list that is written one item per line."""


class _Writer(_Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # or an edit to one layer would change others


_Writer.add_representer(Inline, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True))
_Writer.add_representer(Lines, lambda dumper, data: dumper.represent_sequence("tag:yaml.org,2002:seq", data, False))


def dump(data: Any) -> str:
    """Block style, except for collections that hold only scalars."""
    return str(
        yaml.dump(data, Dumper=_Writer, sort_keys=False, default_flow_style=None, allow_unicode=True, width=2**30)
    )
