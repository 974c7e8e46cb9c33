from pathlib import Path
from typing import Annotated

from typer import Option

from ...planning.planner import make_plan
from ...plans.recipe import load_recipe
from ..console import note
from ..options import FrontendOption, ModelOptions, NoWeightsOption, RecipeOption, takes_model
from ..plans import plan_result, show_plan
from ..results import Result


@takes_model
def command(
    model: ModelOptions,
    recipe: RecipeOption = "int8",
    output: Annotated[Path | None, Option("-o", "--output", help="Write the plan here.")] = None,
    frontend: FrontendOption = "auto",
    no_weights: NoWeightsOption = False,
) -> Result:
    """Decide for each layer whether and how to quantize it."""
    wanted = load_recipe(recipe)
    source = model.load(no_weights=no_weights)
    plan = make_plan(source.model, source.example, wanted, frontend)
    if output:
        plan.save(output)
    show_plan(plan)
    note(f"Wrote {output}." if output else "Add -o plan.yaml to save the plan.")
    return plan_result(plan)
