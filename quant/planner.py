"""From a model to its plan."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from analyzer import Facts, Opaque, analyze, capture
from analyzer.collector import no_collection
from analyzer.passes.scaling import find_scalings

from .fingerprint import fingerprint
from .planning.decide import decide
from .planning.edits import Smoothing
from .planning.plan import Plan
from .planning.recipe import RecipeLike, load_recipe

if TYPE_CHECKING:
    from torch import nn


@no_collection()
def make_plan(
    model: "nn.Module",
    example: Any,
    recipe: RecipeLike = "int8",
    frontend: str = "auto",
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> Plan:
    """Decide for every weighted layer whether and how to quantize it. The model is left as it was.

    The plan describes the model after the recipe's transforms, and has the fingerprint of the model before them.
    """
    from analyzer.capture.inputs import read_example
    from analyzer.capture.isolation import unwrap

    wanted = load_recipe(recipe)
    with ExitStack() as stack:
        records = []
        if wanted.transforms:
            from .transforms.pipeline import replayed

            example, to_inputs = read_example(example, to_inputs), None
            records = stack.enter_context(replayed(model, wanted.transforms, example, opaque))
        facts = analyze(capture(model, example, frontend, to_inputs=to_inputs, opaque=opaque))
    plan = decide(facts, wanted, fingerprint(model))
    plan.transforms, plan.smoothing = records, smoothing_of(facts)
    plan.model.kept_in_float = sorted(getattr(unwrap(model), "_keep_in_fp32_modules", None) or [])
    return plan


def smoothing_of(facts: Facts) -> list[Smoothing]:
    return [
        Smoothing(
            producer=scaling.producer,
            consumers=list(scaling.consumers),
            offset=scaling.offset,
            module=facts.graph.modules[scaling.module].rpartition(".")[2] if scaling.offset else "",
            aligned=scaling.aligned,
        )
        for scaling in find_scalings(facts)
    ]
