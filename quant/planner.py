"""From a model to its plan."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from analyzer import Opaque, analyze, capture

from .fingerprint import fingerprint
from .planning.decide import decide
from .planning.plan import Plan
from .planning.recipe import RecipeLike, load_recipe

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
    """Decide for every weighted layer whether and how to quantize it. The model is left as it was."""
    wanted = load_recipe(recipe)
    facts = analyze(capture(model, example, frontend, to_inputs=to_inputs, opaque=opaque))
    return decide(facts, wanted, fingerprint(model))
