"""Plans a model's quantization, and carries the plan out."""

from importlib import import_module
from typing import Any

from analyzer import QuantplanError

from .planner import make_plan
from .planning.compare import diff_plans
from .planning.plan import Plan, load_plan
from .planning.recipe import Recipe, load_recipe

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "transform": ".transforms",
    "prepare": ".runtime",
    "calibrate": ".runtime",
    "save": ".runtime",
    "load": ".runtime",
    "export_onnx": ".onnx",
    "evaluate": ".evaluation",
    "tune": ".tuning",
    "export_plan": ".backends",
    "check": ".backends",
    "draw": ".report",
    "write_report": ".report",
}

__all__ = ["Plan", "QuantplanError", "Recipe", "diff_plans", "load_plan", "load_recipe", "make_plan", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
