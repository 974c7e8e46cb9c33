"""Tells whether a plan was made for a model."""

import hashlib
from typing import TYPE_CHECKING

from analyzer import Facts, QuantplanError
from analyzer.errors import suggest

from .planning.plan import Plan

if TYPE_CHECKING:
    from torch import nn


def fingerprint(model: "nn.Module") -> str:
    """Of parameter names and shapes, and torch's activation modules. Values, dtype and device do not count.

    Stored plans hold this hash, so what goes into it must never change.
    """
    from torch.nn.modules import activation

    from analyzer.capture.isolation import class_name, unwrap

    lines = []
    for name, module in unwrap(model).named_modules():
        lines += [f"{name}.{key}{tuple(p.shape)}" for key, p in module._parameters.items() if p is not None]
        if (kind := class_name(module).rpartition(".")[2]) in activation.__all__:
            lines.append(f"{name}:{kind}")
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]


def check_made_for(model: "nn.Module", plan: Plan) -> None:
    """A plan without a fingerprint, as one written by hand, is taken on its layer names alone."""
    if plan.model.fingerprint not in ("", own := fingerprint(model)):
        raise QuantplanError(
            f"The plan was made for another model ({plan.model.name}, fingerprint {plan.model.fingerprint}), not for "
            f"this {type(model).__name__} ({own}). Make a new one with `quantplan plan`."
        )


def check_layers(plan: Plan, facts: Facts) -> None:
    for name in (*plan.layers, *(name for group in plan.shared_inputs for name in group)):
        if name not in facts.layers:
            raise QuantplanError(
                f"The plan has a layer {name!r}, but the model runs none of that name on the example."
                f"{suggest(name, facts.layers)}"
            )
