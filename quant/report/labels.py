"""How a plan's decisions look in a picture."""

from collections import defaultdict
from collections.abc import Iterator

from analyzer import Facts, Node
from analyzer.draw.boxes import Box, Style, layer_path, op_path, shape_text
from analyzer.ir.ops import ATTENTION

from ..plans.notebook import FLOAT, QUANTIZED
from ..plans.plan import Bounds, LayerPlan, MatmulPlan, Plan
from ..plans.specs import Spec

# Blue against orange, and light against dark: no common colour blindness confuses these. Float is dashed too.
_BY_BITS = {
    8: QUANTIZED,
    5: Style("5 to 7 bits", "#8cc2ea", "#1f6aa5"),
    4: Style("4 bits", "#2670ad", "#124a78", "#ffffff"),
    2: Style("3 bits or fewer", "#0d3559", "#061e35", "#ffffff"),
}
STYLES = (*_BY_BITS.values(), FLOAT)

Decision = LayerPlan | MatmulPlan


def settings(entry: Decision) -> dict[str, Spec | None]:
    """What each of its operands is quantized to."""
    if isinstance(entry, LayerPlan):
        specs: dict[str, Spec | None] = {"weight": entry.weight, "input": entry.input}
    else:
        specs = {"left": entry.left.input, "right": entry.right.input}
    return specs if entry.quantized else dict.fromkeys(specs)


def bits_of(entry: Decision) -> int | None:
    """The weight's, or the input's where no weight is quantized."""
    return next((spec.bits for spec in settings(entry).values() if spec), None)


def style_of(entry: Decision) -> Style:
    bits = bits_of(entry)
    return next(style for least, style in _BY_BITS.items() if bits >= least) if bits else FLOAT


def stored_bits(layer: LayerPlan) -> float:
    """For each weight, scales included."""
    return 8 * layer.stored_bytes / max(layer.size.params, 1)


def bits_text(bits: float) -> str:
    return f"{bits:.1f}" if bits < 10 else f"{bits:.0f}"


def range_text(bounds: Bounds, digits: int = 4) -> str:
    return f"[{bounds[0] + 0.0:.{digits}g}, {bounds[1]:.{digits}g}]"


def plan_boxes(facts: Facts, plan: Plan, detail: str) -> list[Box]:
    return [*_layer_boxes(facts, plan, detail), *_product_boxes(facts, plan, detail)]


def _layer_boxes(facts: Facts, plan: Plan, detail: str) -> Iterator[Box]:
    for name, found in facts.layers.items():
        layer = plan.layers.get(name) or LayerPlan(kind=found.kind, action="skip", why="not in the plan")  # type: ignore[arg-type]
        nodes = tuple(dict.fromkeys(call.node for call in found.calls))
        specs = settings(layer)
        decision = _brief(specs) if layer.quantized else "float"
        calls = (f"called {len(nodes)} times",) if len(nodes) > 1 else ()
        about = (
            f"{layer.kind} {shape_text(next(iter(found.weights.values())).shape)}",
            *(f"{operand}: {spec or 'float'}" for operand, spec in specs.items()),
            f"input range {range_text(layer.input_range)}",
            layer.why,
            *(node.source for node in nodes[:1]),
            *calls,
        )
        yield Box(
            layer_path(name),
            nodes,
            style_of(layer),
            lines={"names": (), "normal": (decision, *calls), "full": about}[detail],
            badges=tuple(layer.roles),
            tooltip=(layer.action, *about),
            names=(name,),
            key=(layer.kind, *specs.values(), layer.single_sided, len(nodes)),
        )


def _product_boxes(facts: Facts, plan: Plan, detail: str) -> Iterator[Box]:
    sites: dict[tuple[Node, ...], dict[str, MatmulPlan]] = defaultdict(dict)  # fused attention holds two
    for name, found in facts.products.items():
        entry = plan.matmuls.get(name) or MatmulPlan(role=found.role, action="skip", why="not in the plan")
        sites[tuple(call[0] for call in found.calls)][name] = entry
    for nodes, products in sites.items():
        entries = list(products.values())
        decisions = [(each.role, *settings(each).values()) for each in entries]
        said = [
            f"{role}: {left or 'float'} \N{MULTIPLICATION SIGN} {right or 'float'}" for role, left, right in decisions
        ]
        lines = tuple(said) if any(each.quantized for each in entries) else ("float",)
        about = ("a product of two activations", *lines, *(each.why for each in entries), nodes[0].source)
        yield Box(
            op_path(nodes[0].scope, nodes[0].op.replace(ATTENTION, "attention")),
            nodes,
            style_of(max(entries, key=lambda each: each.quantized)),
            form="pill",
            lines={"names": (), "normal": lines, "full": about}[detail],
            tooltip=about,
            names=tuple(products),
            key=tuple(decisions),
        )


def _brief(specs: dict[str, Spec | None]) -> str:
    """Only the number types, such as `w int8 · in uint8`."""
    weight, data = (str(spec or "float").split()[0].rstrip(",") for spec in specs.values())
    return f"w {weight} \N{MIDDLE DOT} in {data}"
