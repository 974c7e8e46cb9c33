"""Plans a model's quantization, and carries the plan out."""

from importlib import import_module
from typing import TYPE_CHECKING

from analyzer import QuantplanError

from .planning.planner import make_plan
from .plans.compare import diff_plans
from .plans.plan import LayerPlan, MatmulPlan, Plan, load_plan
from .plans.recipe import Recipe, load_recipe
from .plans.specs import InputSpec, WeightSpec

__all__ = [
    "Evaluation",
    "InputSpec",
    "LayerPlan",
    "MatmulPlan",
    "Outcome",
    "Plan",
    "QuantplanError",
    "Recipe",
    "WeightSpec",
    "calibrate",
    "check",
    "diff_plans",
    "draw",
    "evaluate",
    "export_onnx",
    "export_plan",
    "load",
    "load_plan",
    "load_recipe",
    "make_plan",
    "prepare",
    "quantize",
    "save",
    "transform",
    "tune",
    "write_report",
]

# These need torch, which takes seconds to import, so they load on first use.
if TYPE_CHECKING:
    from .backends import check, export_plan
    from .evaluation import Evaluation
    from .pipeline import Outcome, evaluate, quantize, tune
    from .report import draw, write_report
    from .rounding import calibrate
    from .runtime import prepare
    from .transforms import transform
    from .writers.checkpoint import load, save
    from .writers.onnx import export_onnx
else:
    _HOMES = {
        ".pipeline": ("Outcome", "evaluate", "quantize", "tune"),
        ".backends": ("check", "export_plan"),
        ".rounding": ("calibrate",),
        ".evaluation": ("Evaluation",),
        ".writers.onnx": ("export_onnx",),
        ".report": ("draw", "write_report"),
        ".runtime": ("prepare",),
        ".transforms": ("transform",),
        ".writers.checkpoint": ("load", "save"),
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
