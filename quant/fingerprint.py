"""Tells whether a plan was made for a model. Stored plans hold this hash, so its inputs must not change."""

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def fingerprint(model: "nn.Module") -> str:
    """Of parameter names and shapes, and torch's activation modules. Values, dtype and device do not count."""
    from torch.nn.modules import activation

    from analyzer.capture.isolation import class_name, unwrap

    lines = []
    for name, module in unwrap(model).named_modules():
        lines += [f"{name}.{key}{tuple(p.shape)}" for key, p in module._parameters.items() if p is not None]
        if (kind := class_name(module).rpartition(".")[2]) in activation.__all__:
            lines.append(f"{name}:{kind}")
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]
