"""From a model to its plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from analyzer import Facts, Opaque, analyze, capture
from analyzer.passes.scaling import find_scalings

from ..plans.edits import Smoothing, TransformRecord
from ..plans.plan import Plan
from ..plans.recipe import Recipe, RecipeLike, load_recipe
from .decisions import decide
from .fingerprint import fingerprint, library_versions

if TYPE_CHECKING:
    from torch import nn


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
    wanted = load_recipe(recipe)
    with examined(model, example, wanted.transforms, frontend, to_inputs=to_inputs, opaque=opaque) as found:
        facts, records = found
    return plan_for(model, facts, wanted, records)


def plan_for(model: "nn.Module", facts: Facts, recipe: Recipe, records: list[TransformRecord]) -> Plan:
    """`model` is as it was before the transforms, and `facts` are of after them."""
    from analyzer.capture.isolation import unwrap

    from ..sources.models.saved_layout import saved_weights

    plan = decide(facts, recipe, fingerprint(model), saved_weights(unwrap(model)))
    plan.transforms, plan.smoothing = records, smoothing_of(facts)
    plan.model.libraries = library_versions(model)
    plan.model.kept_in_float = sorted(getattr(unwrap(model), "_keep_in_fp32_modules", None) or [])
    return plan


@contextmanager
def examined(
    model: "nn.Module",
    example: Any,
    transforms: Sequence[TransformRecord],
    frontend: str = "auto",
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> Iterator[tuple[Facts, list[TransformRecord]]]:
    """The facts about a model after transforms, and their resolved edits. The model has them inside the block."""
    with ExitStack() as stack:
        records = []
        if transforms:
            from analyzer.capture.inputs import read_example

            from ..transforms.pipeline import replayed

            example, to_inputs = read_example(example, to_inputs), None
            records = stack.enter_context(replayed(model, transforms, example, opaque))
        yield analyze(capture(model, example, frontend, to_inputs=to_inputs, opaque=opaque)), records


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
