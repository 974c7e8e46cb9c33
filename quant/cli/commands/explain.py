from pathlib import Path
from typing import Annotated

from typer import Argument

from ...plans.plan import Bounds, LayerPlan, MatmulPlan, Plan, load_plan
from ...plans.summary import in_bytes
from ..console import say
from ..results import Result


def command(
    plan_file: Annotated[Path, Argument(metavar="PLAN")],
    name: Annotated[str, Argument(metavar="LAYER", help="A layer, or a product of two activations.")],
) -> Result:
    """Show one layer's decision, and the ops that it rests on."""
    plan = load_plan(plan_file)
    entry = plan.matmuls.get(name) or plan.layer(name)
    say(f"{name}: {entry.action}", "bold")
    facts = _of_product(entry) if isinstance(entry, MatmulPlan) else _of_layer(name, entry, plan)
    for label, text in {"why": entry.why, **facts}.items():
        if text:
            say(f"  {label:<14}{text}")
    for item in plan.evidence:
        if name in item.layers:
            say("\nHow its input is made (op, source line, proved range):")
            say("\n".join(f"  {step}" for step in item.chain))
    return {
        "name": name,
        **entry.model_dump(),
        "evidence": [item.chain for item in plan.evidence if name in item.layers],
    }


def _of_layer(name: str, layer: LayerPlan, plan: Plan) -> dict[str, str]:
    siblings = [other for group in plan.shared_inputs if name in group for other in group if other != name]
    return {
        "kind": f"{layer.kind} ({layer.module})" if layer.module else layer.kind,
        "roles": ", ".join(layer.roles),
        "weight": str(layer.weight) if layer.quantized and layer.weight else "",
        "input": str(layer.input) if layer.quantized and layer.input else "",
        "input range": _range(layer.input_range, layer.single_sided),
        "shares input": ", ".join(siblings),
        "tied to": ", ".join(layer.tied_to),
        "tower": layer.tower or "",
        "size": f"{layer.size.params:,} weights, {layer.size.macs:,} MACs, "
        f"{in_bytes(layer.size.bytes)} -> {in_bytes(layer.stored_bytes)}",
    }


def _of_product(product: MatmulPlan) -> dict[str, str]:
    return {
        side: _range(operand.input_range, operand.single_sided)
        + (f", {operand.input}" if product.quantized and operand.input else "")
        for side, operand in (("left", product.left), ("right", product.right))
    }


def _range(bounds: Bounds, single_sided: bool) -> str:
    return f"[{bounds[0]:g}, {bounds[1]:g}]" + (", single-sided" if single_sided else "")
