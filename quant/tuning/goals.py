"""The user's goal, as a budget on what the units spend."""

from dataclasses import dataclass
from math import ceil, isfinite
from numbers import Real
from typing import Any, Literal

from analyzer import QuantplanError

from ..planning.plan import Plan
from .costs import float_macs, float_product_macs, stored_bits, weight_count
from .units import Setting, Unit

_SHARE_ROUNDING = 5e-5  # a plan's totals give its share of MACs to four decimals, and that share must fit it


@dataclass(frozen=True)
class Goal:
    """Under `max_kl`, bits are the cost to bring down and `value` bounds the damage."""

    kind: Literal["weight_bits", "float_macs", "max_kl"]
    value: float

    @property
    def frees_widths(self) -> bool:
        return self.kind != "float_macs"

    def cost(self, unit: Unit, setting: Setting) -> int:
        return (stored_bits if self.frees_widths else float_macs)(unit.planned(setting))

    def budget(self, plan: Plan) -> float:
        if self.frees_widths:
            return self.value * weight_count(plan)
        return (self.value + _SHARE_ROUNDING) * plan.totals.macs - float_product_macs(plan)

    def check(self, least: int, plan: Plan) -> None:
        """Refuses a budget below the least that the units can spend."""
        if self.kind == "max_kl" or least <= self.budget(plan):
            return
        if self.frees_widths:
            wanted = f"{self.value:g} average weight bits"
            nearest = ceil(least / weight_count(plan) * 100) / 100
            cause = "Weights have 2 bits or more, and the recipe's rules and target hold"
        else:
            wanted = f"a share of {self.value:g} of MACs in float"
            nearest = ceil((least + float_product_macs(plan)) / plan.totals.macs * 1e4) / 1e4
            cause = "The recipe's rules and target hold, and activation products stay as it sets them"
        raise QuantplanError(f"No plan reaches {wanted}: the nearest possible is {nearest:g}. {cause}.")


def read_goal(**given: Any) -> Goal:
    chosen = [(kind, value) for kind, value in given.items() if value is not None]
    if len(chosen) != 1:
        raise QuantplanError("Give exactly one goal: --weight-bits, --float-macs or --max-kl (in Python, with _).")
    [(kind, value)] = chosen
    if not isinstance(value, Real) or not isfinite(value) or value < 0:
        raise QuantplanError(f"{kind} must be a number, 0 or more, not {value!r}.")
    if kind == "float_macs" and float(value) > 1:
        raise QuantplanError(f"float_macs is a share from 0 to 1, not {float(value):g}. For 10%, give 0.1.")
    return Goal(kind, float(value))  # type: ignore[arg-type]
