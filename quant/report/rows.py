"""The report's table, and the details behind each row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from analyzer.draw.boxes import Style
from analyzer.errors import listed

from ..formats.catalogue import FORMATS
from ..plans.plan import Bounds, LayerPlan
from ..plans.sharing import own_bytes
from ..plans.summary import in_bytes
from .labels import FLOAT, Decision, bits_of, bits_text, range_text, settings, stored_bits, style_of
from .measures import Spread
from .planned_model import PlannedModel
from .scores import Score

_SKIPPED = "skipped: it stays in float"
NUMBER_TYPES = [name for name, each in FORMATS.items() if each.bits]
NUMBER_TYPES += [f"{name}{bits}" for name, each in FORMATS.items() if not each.bits for bits in (*range(2, 9), 16)]


class Row(NamedTuple):
    """A layer or a product of two activations."""

    name: str
    kind: str
    roles: Sequence[str]
    weight: str
    input: str
    reason: str
    macs: int
    details: dict[str, str]
    decision: Decision
    bytes: int = 0  # what it adds to the plan's size
    tied: bool = False  # its weight is counted in an earlier row

    @property
    def style(self) -> Style:
        return style_of(self.decision)

    def for_script(self) -> dict[str, object]:
        words = [self.name, *self.roles, self.kind, self.weight, self.input, self.reason]
        widths = [str(bits)] if (bits := bits_of(self.decision)) else []
        if isinstance(self.decision, LayerPlan):
            widths.append(bits_text(stored_bits(self.decision)))
        return {
            "name": self.name,
            "isProduct": self.kind == "product",
            "quantized": self.style is not FLOAT,
            "types": [spec.number_type for spec in settings(self.decision).values() if spec],
            "bits": widths,
            "searched": "\n".join(words),
            "details": [(label, text) for label, text in self.details.items() if text],
        }


def layer_rows(
    planned: PlannedModel,
    weights: Mapping[str, Spread],
    activations: Mapping[str, Bounds],
    scores: Mapping[str, Score],
) -> Iterator[Row]:
    plan, facts = planned.plan, planned.facts
    chains = {name: item.chain for item in plan.evidence for name in item.layers}
    sharing = {name: group for group in plan.shared_inputs for name in group}
    sizes = own_bytes(plan)
    for name, layer in plan.layers.items():
        calls = facts.layers[facts.inferred.get(name, name)].calls
        weight, data = (str(spec or "float") for spec in settings(layer).values())
        tied = sizes[name].after < layer.stored_bytes
        details = {
            "Decision": f"quantized: weight {weight}; input {data}" if layer.quantized else _SKIPPED,
            "Reason": layer.why,
            "Sensitivity": scores[name].text(name, plan.measured) if plan.measured and name in scores else "",
            "Proved input range": _proved(layer.input_range, layer.single_sided),
            "Measured input range": range_text(activations[name]) if name in activations else "",
            "Weight range": range_text(weights[name][:2]) if name in weights else "",
            "Source": listed(call.node.source for call in calls if call.node.source),
            "Size": _size(layer) + (", counted under the layer that it is tied to" if tied else ""),
            "Shares its input with": listed(other for other in sharing.get(name, ()) if other != name),
            "Tied to": listed(layer.tied_to),
            "How its input is made": "\n".join(chains.get(name, ())),
        }
        yield Row(
            name=name,
            kind=layer.kind,
            roles=layer.roles,
            weight=weight,
            input=data,
            reason=layer.why,
            macs=layer.size.macs,
            details=details,
            decision=layer,
            bytes=sizes[name].after,
            tied=tied,
        )


def product_rows(planned: PlannedModel) -> Iterator[Row]:
    for name, product in planned.plan.matmuls.items():
        operands = " \N{MULTIPLICATION SIGN} ".join(str(spec or "float") for spec in settings(product).values())
        found = planned.facts.products.get(name)
        details = {
            "Decision": f"quantized: {operands}" if product.quantized else _SKIPPED,
            "Reason": product.why,
            "Proved left range": _proved(product.left.input_range, product.left.single_sided),
            "Proved right range": _proved(product.right.input_range, product.right.single_sided),
            "Source": found.calls[0][0].source if found else "",
        }
        yield Row(
            name=name,
            kind="product",
            roles=[product.role],
            weight="none",
            input=operands if product.quantized else "float",
            reason=product.why,
            macs=product.macs,
            details=details,
            decision=product,
        )


def _proved(bounds: Bounds, single_sided: bool) -> str:
    return range_text(bounds) + (", single-sided" if single_sided else "")


def _size(layer: LayerPlan) -> str:
    before, after = in_bytes(layer.size.bytes), in_bytes(layer.stored_bytes)
    change = before if before == after else f"{before} \N{RIGHTWARDS ARROW} {after}"
    return f"{layer.size.params:,} weights, {change}"
