"""What the optional mlx-lm can tell: whether it takes a model, where it puts each weight, and what a folder computes.

MLX computes nothing until a value is needed, so a whole model of zeros costs no memory.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from analyzer.errors import brief

from .config import Settings
from .tensors import Module, Weight

_MOST_MACS_ON_A_CPU = 2e10  # about half a minute. Its builds for Linux have no fast matrix product.


class CannotLoad(Exception):
    """The message is what mlx-lm said."""


def is_installed() -> bool:
    """On Linux, pip installs it without anything to run on unless it is asked for that."""
    try:
        import_module("mlx_lm.utils")
    except ImportError:
        return False
    return True


def name_and_version() -> str:
    return f"mlx-lm {version('mlx-lm')}"


def affordable_tokens(parameters: int) -> int:
    """How many the check can have it run."""
    import mlx.core as mx

    return int(_MOST_MACS_ON_A_CPU / parameters) if mx.default_device() == mx.cpu else sys.maxsize


def keeps_a_window(settings: Settings) -> bool:
    """Whether any layer of its model forgets the tokens that lie far back."""
    from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

    with _asking():
        caches = make_prompt_cache(_built(settings))
    return any(isinstance(each, RotatingKVCache) for cache in caches for each in getattr(cache, "caches", [cache]))


def check_loads(settings: Settings, outline: Mapping[str, Tensor]) -> None:
    """A checkpoint in float, with tensors of these names and shapes."""
    with _asking():
        model, tensors = _sanitized(settings, outline, {})
        model.load_weights(list(tensors.items()))


def modules_of(settings: Settings, outline: Mapping[str, Tensor], weights: list[Weight]) -> dict[str, list[Module]]:
    """For each weight whose rows all reach modules that can be quantized, unchanged.

    In place of its codes, each row is given the weight's number and its own.
    """
    import mlx.core as mx

    marked: dict[str, mx.array] = {}
    for number, weight in enumerate(weights):
        rows = torch.arange(weight.rows_shape[-1], dtype=torch.int32).expand(weight.rows_shape).flatten()
        marks = weight.as_saved(torch.stack([torch.full_like(rows, number), rows], 1))
        marked |= {name: mx.array(each.numpy()) for name, each in marks.items()}
    with _asking():
        model, tensors = _sanitized(settings, outline, marked)
    found: dict[int, list[Module]] = defaultdict(list)
    for path, module in model.named_modules():
        given = tensors.get(f"{path}.weight")
        if hasattr(module, "to_quantized") and given is not None and (given.dtype, given.shape[-1]) == (mx.uint32, 2):
            numbers, rows = np.array(given[0] if given.ndim > 2 else given).T.tolist()
            if len(set(numbers)) == 1 and given.ndim == len(weights[numbers[0]].layout.shape):
                found[numbers[0]].append(Module(path, rows))
    return {
        weights[number].name: sorted(modules, key=lambda module: module.rows[0])
        for number, modules in found.items()
        if sorted(row for module in modules for row in module.rows) == list(range(weights[number].rows_shape[-1]))
    }


def loaded(folder: Path) -> Callable[[Tensor], Tensor]:
    """A function from tokens to logits. The weights are read when it is first called."""
    import mlx.core as mx
    from mlx_lm.utils import load_model

    with _asking():
        model, _ = load_model(folder, lazy=True)

    def logits(tokens: Tensor) -> Tensor:
        with _asking():
            result = model(mx.array(tokens.cpu().numpy())).astype(mx.float32)
            mx.eval(result)
        return torch.from_numpy(np.array(result))

    return logits


def _built(settings: Settings) -> Any:
    from mlx_lm.utils import _decode_tagged_floats, _get_classes

    model_class, arguments = _get_classes(settings)
    return model_class(arguments.from_dict(_decode_tagged_floats(settings)))


def _sanitized(settings: Settings, outline: Mapping[str, Tensor], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The first steps of its loader: the model, and the checkpoint's tensors as the model wants them."""
    import mlx.core as mx

    model = _built(settings)
    tensors = {name: mx.zeros(tuple(each.shape)) for name, each in outline.items()} | given
    return model, model.sanitize(tensors) if hasattr(model, "sanitize") else tensors


@contextmanager
def _asking() -> Iterator[None]:
    """Each of its models has code of its own, which may fail in any way. One exits if a package is missing."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise CannotLoad(brief(error)) from error
