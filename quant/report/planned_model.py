"""What a picture or a report is of: a plan, and the facts about the model that it describes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from analyzer import Facts, QuantplanError

from ..files import PathLike
from ..planning.decisions import decide
from ..planning.fingerprint import check_layers, check_made_for
from ..planning.planner import examined
from ..plans.edits import TransformRecord
from ..plans.plan import Plan, SavedWeight, load_plan
from ..plans.recipe import Recipe, RecipeLike, load_recipe

if TYPE_CHECKING:
    from torch import nn

    from ..runtime.quantization import Quantization

_ORDER = "Give a torch.nn.Module, an example input, and then the plan."


@dataclass(frozen=True)
class PlannedModel:
    facts: Facts
    plan: Plan
    model: "nn.Module | None" = None
    quantization: "Quantization | None" = None  # of a prepared model


@contextmanager
def planned_model(
    model: "nn.Module | Facts",
    example: Any,
    plan: Plan | PathLike | None,
    recipe: RecipeLike | None,
    frontend: str,
    **reading: Any,
) -> Iterator[PlannedModel]:
    """Inside the block, the model has the plan's transforms."""
    wanted = _plan_or_recipe(plan, recipe)
    if isinstance(model, Facts):
        if wanted.transforms:
            raise QuantplanError("Transforms change the graph, so facts are not enough. Give the model and an example.")
        yield PlannedModel(model, _plan_for(model, wanted, [], {}))
        return

    from torch import nn

    from ..runtime.quantization import find_quantization
    from ..runtime.scopes import uninstalled
    from ..sources.models.saved_layout import saved_weights

    if not isinstance(model, nn.Module) or example is None or isinstance(example, Plan):
        raise QuantplanError(_ORDER)
    if quantization := find_quantization(model):
        if plan is not None or recipe is not None:
            raise QuantplanError("A prepared model has its own plan. Give no other, or give the original model.")
        with uninstalled(model), examined(model, example, [], "eager", **reading) as (facts, _):
            yield PlannedModel(facts, quantization.plan, model, quantization)
        return
    if isinstance(wanted, Plan):
        check_made_for(model, wanted)
    with examined(model, example, wanted.transforms, frontend, **reading) as (facts, records):
        yield PlannedModel(facts, _plan_for(facts, wanted, records, saved_weights(model)), model)


def _plan_or_recipe(plan: Plan | PathLike | None, recipe: RecipeLike | None) -> Plan | Recipe:
    if plan is None:
        return load_recipe(recipe or "int8")
    if recipe is not None:
        raise QuantplanError("A plan has no need of a recipe. Give one or the other.")
    if not isinstance(plan, Plan | str | os.PathLike):
        raise QuantplanError(_ORDER)
    return plan if isinstance(plan, Plan) else load_plan(plan)


def _plan_for(
    facts: Facts, wanted: Plan | Recipe, records: list[TransformRecord], saved: dict[str, SavedWeight]
) -> Plan:
    if isinstance(wanted, Recipe):
        return decide(facts, wanted, saved=saved).model_copy(update={"transforms": records})
    check_layers(wanted, facts)
    return wanted
