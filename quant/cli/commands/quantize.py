from typing import Annotated

from typer import Option

from ...plans.recipe import load_recipe
from ..options import DataOptions, ModelOptions, takes_model
from ..results import Result
from ..run_options import GoalOptions, OutputOptions, RunOptions, run_quantize


@takes_model
def command(
    model: ModelOptions,
    out: OutputOptions,
    data: DataOptions,
    goal: GoalOptions,
    run: RunOptions,
    recipe: Annotated[
        str | None, Option("-r", "--recipe", help="A built-in recipe or a YAML file. By default one is picked.")
    ] = None,
) -> Result | None:
    """Plan or tune, then write the quantized model and measure it. The exit status is 1 on a collapse."""
    from ...tuning.goals import goals_for

    goals_for(goal.size or (), **goal.others())
    return run_quantize(model, data, out, run, recipe=load_recipe(recipe) if recipe else None, goal=goal)
