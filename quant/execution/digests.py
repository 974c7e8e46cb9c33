"""Names for kept results, which change whenever the result might."""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType

import numpy as np
from torch import Tensor, nn

import analyzer
from analyzer.capture.holders import contents, reachable
from analyzer.capture.inputs import Arguments

from ..formats.packing import bytes_of
from ..progress import track
from .weight_store import Read

_PLAIN = (bool, int, float, str, bytes, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(parts: Iterable[Tensor | str]) -> str:
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(f"{part.dtype}{tuple(part.shape)}".encode())
            state.update(bytes_of(part.detach().to_dense()))
        else:
            state.update(f"{len(part)} {part}".encode(errors="backslashreplace"))
    return state.hexdigest()[:32]


class HashingReader:
    """A `Read` that hashes each of the model's tensors the first time that it is read, for whatever purpose."""

    def __init__(self, model: nn.Module, read: Read) -> None:
        self._model, self._read = model, read
        self._hashes = {name: "" for name, _ in chain(model.named_parameters(), model.named_buffers())}

    def __call__(self, name: str) -> Tensor:
        tensor = self._read(name)
        if self._hashes.get(name) == "":
            self._hashes[name] = digest([tensor])
        return tensor

    def model_digest(self) -> str:
        """Of the weights, of every setting that the model's code can reach, and of that code and ours."""
        unread = [name for name, known in self._hashes.items() if not known]
        for name in track(unread, "Reading the weights", len(unread)):
            self(name)
        own = {id(each) for each in chain(self._model.parameters(), self._model.buffers())}
        return digest(chain([repr(self._hashes), _our_code()], _described(self._model, own), _code_of(self._model)))


def data_digest(batches: Iterable[Arguments]) -> str:
    return digest(part for batch in batches for part in _described((batch.args, batch.kwargs), set()))


def _described(root: object, known: set[int]) -> Iterator[Tensor | str]:
    """All that an object holds, however deep in containers, classes, closures or globals, apart from what is known."""
    seen: dict[int, tuple[int, object]] = {}  # it keeps each alive, so that no id is used again
    pending = [root]
    while pending:
        item = pending.pop()
        if type(item) in _PLAIN:
            yield repr(item)
        elif id(item) in seen or id(item) in known:
            yield f"again {seen[id(item)][0]}" if id(item) in seen else "known"
        else:
            seen[id(item)] = len(seen), item
            label, parts = _opened(item)
            yield label
            pending += parts


def _opened(item: object) -> tuple[Tensor | str, list[object]]:
    """What an object is by itself, and its parts."""
    if isinstance(item, Tensor):
        return (repr(item.shape) if item.is_meta else item), []
    if isinstance(item, np.ndarray):
        return f"{item.dtype} {item.shape}", [item.tolist() if item.dtype.hasobject else _hash(item.tobytes())]
    if isinstance(item, CodeType):  # code in a notebook has no file
        return repr((item.co_code, item.co_names)), list(item.co_consts)
    if isinstance(item, set | frozenset):
        return repr(sorted(map(_text, item))), []
    held = contents(item)
    parts = list(reachable(item, held))
    if isinstance(item, FunctionType):
        parts += [item.__code__, item.__kwdefaults__]
    if isinstance(item, nn.Module):
        hooks = chain(item._forward_hooks.values(), item._forward_pre_hooks.values())
        parts += [*hooks, *item._parameters.values()]
    return _text(list(held) or item), parts


def _text(item: object) -> str:
    return _ADDRESS.sub("", repr(item))


def _code_of(model: nn.Module) -> Iterator[str]:
    names = sorted({"torch", *(cls.__module__ for module in model.modules() for cls in type(module).__mro__)})
    for name in names:
        yield str(getattr(sys.modules.get(name.partition(".")[0]), "__version__", ""))
        if (path := Path(getattr(sys.modules.get(name), "__file__", None) or "")).is_file():
            yield _hash(path.read_bytes())


@cache
def _our_code() -> str:
    """All of it, since any change may round or score differently."""
    folders = Path(__file__).parents[1], Path(analyzer.__file__).parent
    return digest(_hash(path.read_bytes()) for folder in folders for path in sorted(folder.rglob("*.py")))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
