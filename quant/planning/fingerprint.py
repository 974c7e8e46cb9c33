"""Tells whether a plan was made for a model."""

import hashlib
import sys
from typing import TYPE_CHECKING

from analyzer import Facts, QuantplanError
from analyzer.errors import suggest

from ..plans.plan import Plan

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


def library_versions(model: "nn.Module") -> dict[str, str]:
    """Of the packages that define the model's modules, and so name its layers. torch's own names do not change."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()} - {"torch"}
    return {package: version for package in sorted(packages) if (version := _version(package))}


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", "")).partition("+")[0]


def _other_versions(plan: Plan) -> str:
    """A sentence on the libraries that have changed since the plan was made, or nothing."""
    changes = [
        f"{package} {then}, and this is {_version(package)}"
        for package, then in plan.model.libraries.items()
        if _version(package) not in ("", then)
    ]
    if not changes:
        return ""
    return f" It was made with {'; with '.join(changes)}. Versions may name layers differently."


def check_made_for(model: "nn.Module", plan: Plan) -> None:
    """A plan without a fingerprint, as one written by hand, is taken on its layer names alone."""
    if plan.model.fingerprint not in ("", own := fingerprint(model)):
        if getattr(model, "peft_config", None):
            raise QuantplanError("The plan is not for this model with its adapter. Give model.merge_and_unload().")
        raise QuantplanError(
            f"The plan was made for another model ({plan.model.name}, fingerprint {plan.model.fingerprint}), not for "
            f"this {type(model).__name__} ({own}).{_other_versions(plan)} Make a new one with `quantplan plan`."
        )


def check_layers(plan: Plan, facts: Facts) -> None:
    for name in (*plan.layers, *(name for group in plan.shared_inputs for name in group)):
        if name not in facts.layers:
            raise QuantplanError(
                f"The plan has a layer {name!r}, but the model runs none of that name on the example."
                f"{suggest(name, facts.layers)}{_other_versions(plan)}"
            )
