"""From a model and its plan to a model that simulates the plan."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from analyzer import Facts, Opaque, QuantplanError, analyze, capture
from analyzer.capture.inputs import read_example
from analyzer.capture.isolation import lacks_weights, unwrap
from analyzer.capture.torchscript import is_scripted
from analyzer.errors import suggest

from ..execution.running import evaluating
from ..files import PathLike
from ..fingerprint import check_layers, check_made_for
from ..planning.plan import Plan, load_plan
from ..transforms import Instrument
from ..transforms.pipeline import replay
from ..transforms.snapshot import copy_model
from .interception import Scoped
from .quantization import Quantization, find_quantization


def prepare(
    model: nn.Module,
    plan: Plan | PathLike,
    example: Any,
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
    instruments: Sequence[Instrument] = (),
) -> nn.Module:
    """A copy of the model, of the same class, that quantizes as the plan says. Calibrate it before running it.

    `instruments` watch the plan's transforms.
    """
    plan = plan.model_copy(deep=True) if isinstance(plan, Plan) else load_plan(plan)
    model = unwrap(model)
    _check_model(model, plan)
    call = read_example(example, to_inputs)
    prepared = copy_model(model)
    replay(prepared, plan.transforms, call, instruments, opaque=opaque)
    graph = capture(prepared, call, "eager", opaque=opaque)
    if graph.writes_parameters:  # some rescale their weights on the first call, which must come before any scale is set
        with evaluating(prepared):
            call.for_model(prepared)(prepared)
        graph = capture(prepared, call, "eager", opaque=opaque)
    facts = analyze(graph)
    _check_plan(plan, facts)

    quantization = Quantization(prepared, plan, facts)
    for name, module in prepared.named_modules():
        module.__dict__["forward"] = Scoped(module, name, quantization)
    # A model may loop over its children, so a new one is safe only under a module that has none.
    leaves = (m for m in prepared.modules() if not m._modules and not hasattr(m, "__len__"))
    next(leaves, prepared).add_module("quantization", quantization)
    return prepared


def _check_model(model: nn.Module, plan: Plan) -> None:
    if find_quantization(model):
        raise QuantplanError("This model is already prepared. Pass the original one.")
    if any(map(is_scripted, model.modules())):
        raise QuantplanError("TorchScript code can be planned but not changed. Give the model's Python class.")
    if lacks_weights(model):
        raise QuantplanError("The model has no weights. Load them first.")
    check_made_for(model, plan)


def _check_plan(plan: Plan, facts: Facts) -> None:
    check_layers(plan, facts)
    claims = [(name, layer.single_sided, facts.input_range(name)) for name, layer in plan.layers.items()]
    for name, product in plan.matmuls.items():
        if product.quantized and name not in facts.products:
            raise QuantplanError(
                f"The plan has a product {name!r}, but the model computes none of that name on the example."
                f"{suggest(name, facts.products)}"
            )
        if product.quantized:
            left, right = facts.operand_ranges(name)
            claims += [(name, product.left.single_sided, left), (name, product.right.single_sided, right)]
    for name, claimed, proved in claims:
        if claimed and not proved.single_sided:
            raise QuantplanError(
                f"The plan says that the input of {name} is single-sided, but in this model it may be negative. "
                "Make a new plan, or set `single_sided: false`."
            )
