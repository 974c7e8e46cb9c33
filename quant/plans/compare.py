"""What differs between two plans."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from analyzer.draw.notebook import table_html

from .edits import TransformRecord
from .name_patterns import fold
from .plan import LayerPlan, MatmulPlan, Plan
from .specs import InputSpec


class Change(NamedTuple):
    subject: str  # a layer, a product or "plan"
    field: str
    old: str
    new: str


@dataclass(frozen=True)
class PlanDiff:
    """True if the plans differ in a decision or a proved fact. Reasons, sizes and warnings do not count."""

    changes: list[Change]

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes)

    def rows(self) -> list[tuple[str, ...]]:
        """The changes, with repeated layers that changed alike folded into one."""
        by_subject: dict[str, tuple[tuple[str, ...], ...]] = {}
        for subject, *change in self:
            by_subject[subject] = (*by_subject.get(subject, ()), tuple(change))
        return [(label, *change) for label, names in fold(by_subject).items() for change in by_subject[names[0]]]

    def _repr_html_(self) -> str:
        return table_html([] if self else [str(self)], ("layer", "field", "old", "new"), self.rows())

    def __str__(self) -> str:
        return "\n".join(f"{c.subject}: {c.field}: {c.old} -> {c.new}" for c in self) or "The plans are the same."


def diff_plans(old: Plan, new: Plan) -> PlanDiff:
    before, after = _summary(old), _summary(new)
    changes = []
    for subject in before | after:
        was, now = before.get(subject, {}), after.get(subject, {})
        fields = [field for field in was | now if was.get(field) != now.get(field)] if was and now else ["action"]
        changes += [Change(subject[1], field, _text(was.get(field)), _text(now.get(field))) for field in fields]
    return PlanDiff(changes)


def _summary(plan: Plan) -> dict[tuple[str, str], dict[str, Any]]:
    whole = {
        "fingerprint": plan.model.fingerprint,
        "target": plan.target,
        **{f"transform {index + 1}": record for index, record in enumerate(plan.transforms)},
        **{f"input shared with {group[0]}": group[1:] for group in plan.shared_inputs if group},
        **{f"smoothing from {pair.producer}": pair.consumers for pair in plan.smoothing},
    }
    return {
        ("plan", "plan"): whole,
        **{("layer", name): _layer(layer) for name, layer in plan.layers.items()},
        **{("matmul", name): _product(product) for name, product in plan.matmuls.items()},
    }


def _layer(layer: LayerPlan) -> dict[str, Any]:
    fields = ["kind", "action", "roles", "single_sided", "input_range", *["weight", "input"] * layer.quantized]
    return {field: getattr(layer, field) for field in fields}


def _product(product: MatmulPlan) -> dict[str, Any]:
    fields = ["single_sided", "input_range", *["input"] * product.quantized]
    operands = {
        f"{side} {field}": getattr(getattr(product, side), field) for side in ("left", "right") for field in fields
    }
    return {"action": product.action, **operands}


def _text(value: Any) -> str:
    if isinstance(value, TransformRecord):
        given = {key: item for key, item in value if item and key != "name"}
        options = (f"{key}={len(item) if isinstance(item, list) else item}" for key, item in given.items())
        return " ".join([value.name, *options])
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(str, value))}]"
    if isinstance(value, InputSpec):  # its short form leaves out how it is calibrated
        hidden = value.model_dump(include={"observer", "balance"}, exclude_defaults=True)
        return ", ".join([str(value), *(f"{key} {setting}" for key, setting in hidden.items())])
    return "none" if value is None else str(value)
