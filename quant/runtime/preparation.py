"""From a model and its plan to a model that simulates the plan."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from analyzer import Facts, Opaque, QuantplanError, analyze, capture
from analyzer.capture.inputs import Arguments, read_example
from analyzer.capture.isolation import lacks_weights, unwrap
from analyzer.capture.torchscript import is_scripted
from analyzer.errors import suggest

from ..execution.batches import evaluating
from ..execution.copies import copy_model
from ..execution.weight_store import fill, reader_of
from ..files import PathLike
from ..planning.fingerprint import check_layers, check_made_for
from ..plans.plan import Plan, load_plan
from ..transforms import Instrument
from ..transforms.pipeline import replay
from .nearest import Nearest
from .quantization import Quantization, find_quantization
from .scopes import install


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
    model = check_model(model, plan)
    prepared = copy_model(model)
    fill(prepared, reader_of(model))
    facts = transformed(prepared, plan, read_example(example, to_inputs), opaque, instruments)

    quantization = Quantization(prepared, plan, facts, tuple(opaque))

    def read(name: str) -> Tensor:
        return quantization.parameter_of(name).detach()

    nearest = Nearest(quantization, read)
    for quantizer, stored in quantization.stored_weights().items():
        quantizer.adopt(nearest.round(quantizer, read(stored.parameter)), read(stored.parameter))
    install(quantization)
    return prepared


def check_model(model: nn.Module, plan: Plan) -> nn.Module:
    """Returns the model inside any wrappers."""
    model = unwrap(model)
    if find_quantization(model):
        raise QuantplanError("This model is already prepared. Pass the original one.")
    if any(map(is_scripted, model.modules())):
        raise QuantplanError("TorchScript code can be planned but not changed. Give the model's Python class.")
    check_made_for(model, plan)
    return model


def transformed(
    model: nn.Module, plan: Plan, call: Arguments, opaque: Sequence[Opaque], instruments: Sequence[Instrument] = ()
) -> Facts:
    """Makes the plan's edits to a model that is ours to change, and holds the plan to the facts that then are."""
    replay(model, plan.transforms, call, instruments, opaque=opaque)
    graph = capture(model, call, "eager", opaque=opaque)
    # Some models rescale their weights on the first call, which must come before any scale is set.
    if graph.writes_parameters and not lacks_weights(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # it may be the memory of the user's own model
        with evaluating(model):
            call.for_model(model)(model)
        graph = capture(model, call, "eager", opaque=opaque)
    facts = analyze(graph)
    check_layers(plan, facts)
    _check_products(plan, facts)
    _check_claims(plan, facts)
    return facts


def _check_products(plan: Plan, facts: Facts) -> None:
    counts = Counter(product.module for product in facts.products.values())
    unlisted = {product.module for name, product in facts.products.items() if name not in plan.matmuls}
    for name, product in plan.matmuls.items():
        if not product.quantized:
            continue
        if name not in facts.products:
            raise QuantplanError(
                f"The plan has a product {name!r}, but the model computes none of that name on the example."
                f"{suggest(name, facts.products)}"
            )
        module = facts.products[name].module
        shifted = f"Products are numbered in order, so {name} may now be another one. Make a new plan."
        if product.among and product.among != counts[module]:
            raise QuantplanError(
                f"{module or 'The model'} computes {counts[module]} activation products, but the plan was made for "
                f"{product.among}. {shifted}"
            )
        if not product.among and module in unlisted:
            warnings.warn(f"{module or 'The model'} computes products that the plan lacks. {shifted}", stacklevel=4)


def _check_claims(plan: Plan, facts: Facts) -> None:
    claims = [(name, layer.single_sided, facts.input_range(name)) for name, layer in plan.layers.items()]
    for name, product in plan.matmuls.items():
        if product.quantized:
            left, right = facts.operand_ranges(name)
            claims += [(name, product.left.single_sided, left), (name, product.right.single_sided, right)]
    for name, claimed, proved in claims:
        if claimed and not proved.single_sided:
            raise QuantplanError(
                f"The plan says that the input of {name} is single-sided, but in this model it may be negative. "
                "Make a new plan, or set `single_sided: false`."
            )
