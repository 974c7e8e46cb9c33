"""Names for kept results, which change whenever the result might."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import CodeType

import torch
from torch import Tensor, nn

from analyzer import Graph
from analyzer.capture.inputs import Arguments, tensors_in

from ..progress import track
from .weight_store import Read

_PLAIN = (bool, int, float, str, type(None))


def digest(parts: Iterable[Tensor | str]) -> str:
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(f"{part.dtype}{tuple(part.shape)}".encode())
            state.update(part.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            state.update(f"{len(part)} {part}".encode(errors="backslashreplace"))
    return state.hexdigest()[:32]


def model_digest(model: nn.Module, read: Read, graph: Graph) -> str:
    """Of the weights, and of the code: the ops that ran, the modules' settings, and the files that define them."""
    names = [name for name, _ in chain(model.named_parameters(), model.named_buffers())]
    tensors = map(read, track(names, "Reading the weights", len(names)))
    steps = [(node.op, node.scope, [arg for arg in node.args.values() if type(arg) is float]) for node in graph]
    return digest(chain([torch.__version__, repr(steps)], _settings(model), _sources(model), tensors))


def data_digest(batches: Iterable[Arguments]) -> str:
    def parts(batch: Arguments) -> list[Tensor | str]:
        others = [repr(each) for each in (*batch.args, *batch.kwargs.values()) if isinstance(each, _PLAIN)]
        return [repr(list(batch.kwargs)), *others, *tensors_in((batch.args, batch.kwargs))]

    return digest(part for batch in batches for part in parts(batch))


def _settings(model: nn.Module) -> Iterator[Tensor | str]:
    for name, module in model.named_modules():
        attributes = {key: item for key, item in vars(module).items() if key != "training"}
        yield repr((name, type(module), {key: item for key, item in attributes.items() if isinstance(item, _PLAIN)}))
        yield from (item for item in attributes.values() if isinstance(item, Tensor) and not item.is_meta)
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        for item in (*attributes.values(), *vars(type(module)).values(), *hooks):  # code in a notebook has no file
            if isinstance(code := getattr(item, "__code__", None), CodeType):
                yield repr((code.co_code, code.co_names, [each for each in code.co_consts if isinstance(each, _PLAIN)]))


def _sources(model: nn.Module) -> Iterator[str]:
    """The model's files, and our own, since another release may round differently."""
    modules = {sys.modules.get(type(module).__module__) for module in model.modules()}
    files = {Path(path) for module in modules if (path := getattr(module, "__file__", None))}
    ours = Path(__file__).parents[1]
    files |= {
        path for folder in ("calibration", "formats", "runtime", "tuning") for path in (ours / folder).rglob("*.py")
    }
    return (hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(files) if path.is_file())
