"""From a model and its plan to a model that simulates the plan."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from analyzer import Facts, Opaque, QuantplanError
from analyzer.capture.inputs import read_example
from analyzer.capture.isolation import unwrap
from analyzer.capture.torchscript import is_scripted
from analyzer.errors import suggest

from ..execution.batches import evaluating
from ..execution.copies import copy_model
from ..execution.weight_store import fill, reader_of
from ..files import PathLike
from ..planning.fingerprint import check_layers, check_made_for
from ..plans.plan import Plan, load_plan
from ..transforms import Instrument
from ..transforms.core import Subject
from ..transforms.pipeline import replay_on
from .nearest import Nearest
from .quantization import Quantization, find_quantization
from .scopes import install
from .training import gains, row_norms, watch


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
    model = check_editable(model)
    check_made_for(model, plan)
    prepared = copy_model(model)
    fill(prepared, reader_of(model))
    subject = Subject(prepared, read_example(example, to_inputs), None, opaque)
    norms = row_norms(prepared) if plan.transforms else {}
    replay_on(subject, plan.transforms, instruments)
    settle(subject)
    check_plan(plan, subject.facts)

    quantization = Quantization(prepared, plan, subject.facts, tuple(opaque))
    quantization.gains = gains(norms, row_norms(prepared)) if norms else {}

    def read(name: str) -> Tensor:
        return quantization.parameter_of(name).detach()

    nearest = Nearest(quantization, read)
    for quantizer, stored in quantization.stored_weights().items():
        quantizer.adopt(nearest.round(quantizer, read(stored.parameter)), read(stored.parameter))
    install(quantization)
    watch(quantization)
    return prepared


def check_editable(model: nn.Module) -> nn.Module:
    """Returns the model inside any wrappers."""
    model = unwrap(model)
    if find_quantization(model):
        raise QuantplanError("This model is already prepared. Pass the original one.")
    if any(map(is_scripted, model.modules())):
        raise QuantplanError("TorchScript code can be planned but not changed. Give the model's Python class.")
    return model


def settle(subject: Subject) -> bool:
    """Some models rescale their weights on the first call, which must come before any scale is set.

    The model must be ours to change, and have its weights. Returns whether any of them changed.
    """
    if not subject.graph.writes_parameters:
        return False
    before = {parameter: parameter.data for parameter in subject.model.parameters()}
    for parameter, data in before.items():
        parameter.data = data.clone()  # it may be the memory of the user's own model
    with evaluating(subject.model):
        subject.example.for_model(subject.model)(subject.model)
    subject.changed()
    return not all(parameter.equal(data) for parameter, data in before.items())


def check_plan(plan: Plan, facts: Facts) -> None:
    """Holds a plan to the facts about the model after its transforms."""
    check_layers(plan, facts)
    _check_products(plan, facts)
    _check_claims(plan, facts)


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
