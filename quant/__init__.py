"""Plans a model's quantization, and carries the plan out."""

from importlib import import_module
from typing import TYPE_CHECKING

from analyzer import QuantplanError

from .planner import make_plan
from .planning.compare import diff_plans
from .planning.plan import LayerPlan, MatmulPlan, Plan, load_plan
from .planning.recipe import Recipe, load_recipe
from .planning.specs import InputSpec, WeightSpec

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
    from .applying import Outcome, quantize
    from .backends import check, export_plan
    from .calibration import calibrate
    from .evaluation import Evaluation, evaluate
    from .onnx import export_onnx
    from .report import draw, write_report
    from .runtime import prepare
    from .transforms import transform
    from .tuning import tune
    from .writers.checkpoint import load, save
else:
    _HOMES = {
        ".applying": ("Outcome", "quantize"),
        ".backends": ("check", "export_plan"),
        ".calibration": ("calibrate",),
        ".evaluation": ("Evaluation", "evaluate"),
        ".onnx": ("export_onnx",),
        ".report": ("draw", "write_report"),
        ".runtime": ("prepare",),
        ".transforms": ("transform",),
        ".tuning": ("tune",),
        ".writers.checkpoint": ("load", "save"),
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
