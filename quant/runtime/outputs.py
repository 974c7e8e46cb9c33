"""A model's results as plain tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def outputs_of(result: Any) -> dict[str, Tensor]:
    """A model's results by name, logits first. Objects such as caches are left out."""

    def walk(item: Any, name: str) -> Iterator[tuple[str, Tensor]]:
        if isinstance(item, Tensor):
            yield name or "output", item
        elif isinstance(item, Mapping):
            for key in sorted(item, key=lambda key: key != "logits"):
                yield from walk(item[key], f"{name}.{key}" if name else str(key))
        elif isinstance(item, list | tuple):
            for index, part in enumerate(item):
                yield from walk(part, f"{name or 'output'}.{index}")

    return dict(walk(result, ""))
