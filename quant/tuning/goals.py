"""The user's goal, as a budget on what the units spend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, isfinite
from numbers import Real

from pydantic import ByteSize, TypeAdapter, ValidationError

from analyzer import QuantplanError

from ..plans.measured import GoalKind
from ..plans.plan import Plan
from .costs import float_macs, float_product_macs, stored_bits, stored_bytes, weight_count
from .units import Setting, Unit

_SHARE_ROUNDING = 5e-5  # a plan's totals give its share of MACs to four decimals, and that share must fit it
_FLAGS = "--weight-bits, --size, --float-macs, --max-time or --max-kl (in Python, with _)"


@dataclass(frozen=True)
class Goal:
    """Under `max_kl`, bits are the cost to bring down and `value` bounds the damage."""

    kind: GoalKind
    value: float
    file_size: Callable[[Plan], int] | None = None  # for `size`: what the target's writer will write

    @property
    def frees_widths(self) -> bool:
        return self.kind not in ("float_macs", "max_time")

    def cost(self, unit: Unit, setting: Setting) -> int:
        measure = {"float_macs": float_macs, "size": stored_bytes}.get(self.kind, stored_bits)
        return measure(unit.planned(setting))

    def budget(self, plan: Plan) -> float:
        """What the units may spend. For a size, the rest of the file depends a little on the plan."""
        if self.file_size:
            return self.value - (self.file_size(plan) - stored_bytes(plan.layers))
        if self.frees_widths:
            return self.value * weight_count(plan)
        return (self.value + _SHARE_ROUNDING) * plan.totals.macs - float_product_macs(plan)

    def allows(self, cost: int, plan: Plan) -> bool:
        return self.kind in ("max_kl", "max_time") or cost <= self.budget(plan)

    def check(self, least: int, cheapest: Plan) -> None:
        """Refuses a budget below the least that the units can spend."""
        if self.allows(least, cheapest):
            return
        cause = "Weights have the narrowest format that fits them, and the recipe's rules and target hold"
        if self.file_size:
            wanted, nearest = f"a size of {self.value:.0f} bytes", f"{self.file_size(cheapest)}"
        elif self.frees_widths:
            wanted = f"{self.value:g} average weight bits"
            nearest = f"{ceil(least / weight_count(cheapest) * 100) / 100:g}"
        else:
            wanted = f"a share of {self.value:g} of MACs in float"
            nearest = f"{ceil((least + float_product_macs(cheapest)) / cheapest.totals.macs * 1e4) / 1e4:g}"
            cause = "The recipe's rules and target hold, and activation products stay as it sets them"
        raise QuantplanError(f"No plan reaches {wanted}: the nearest possible is {nearest}. {cause}.")


def read_goal(**given: float | str | None) -> Goal:
    if (goal := optional_goal(**given)) is None:
        raise QuantplanError(f"Give exactly one goal: {_FLAGS}.")
    return goal


def goals_for(sizes: Sequence[float | str], **others: float | None) -> list[Goal]:
    """One for each size. Without sizes, there is one at most."""
    goals = [optional_goal(size=size, **others) for size in sizes] or [optional_goal(**others)]
    return [goal for goal in goals if goal]


def optional_goal(**given: float | str | None) -> Goal | None:
    chosen = [(kind, value) for kind, value in given.items() if value is not None]
    if not chosen:
        return None
    if len(chosen) > 1:
        raise QuantplanError(f"Give exactly one goal: {_FLAGS}.")
    [(kind, value)] = chosen
    if kind == "size" and isinstance(value, str):
        value = _bytes_in(value)
    if not isinstance(value, Real) or not isfinite(value) or value < 0:
        raise QuantplanError(f"{kind} must be a number, 0 or more, not {value!r}.")
    if kind == "float_macs" and float(value) > 1:
        raise QuantplanError(f"float_macs is a share from 0 to 1, not {float(value):g}. For 10%, give 0.1.")
    return Goal(kind, float(value))  # type: ignore[arg-type]


class _Size(ByteSize):
    # ByteSize ignores whatever follows a match, so it would read 1,5GB as one byte.
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


def _bytes_in(text: str) -> int:
    try:
        return int(TypeAdapter(_Size).validate_python(text))
    except ValidationError as error:
        raise QuantplanError(
            f"Cannot read the size {text!r}. Give bytes, or a number with kB, MB, GB, MiB or GiB. "
            "Use a decimal point and no thousands separators, as in 1.5GB or 1500MB."
        ) from error
