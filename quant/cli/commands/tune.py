from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ...plans.recipe import load_recipe
from ..console import note
from ..options import DataOptions, ModelOptions, takes_model
from ..plans import plan_result, show_plan
from ..results import Result
from ..run_options import BaseOption, GoalOptions, RunOptions


@takes_model
def command(
    model: ModelOptions,
    data: DataOptions,
    goal: GoalOptions,
    run: RunOptions,
    recipe: Annotated[
        str | None, Option("-r", "--recipe", help="A built-in recipe or a YAML file. Usually int8; with --base, gguf.")
    ] = None,
    base: BaseOption = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write the plan here.")] = None,
) -> Result | None:
    """Measure which layers hurt, and spend a budget on them."""
    from ...execution.ranks import launched_group, rank
    from ...pipeline.job import Settings
    from ...pipeline.tune import tuned_plan
    from ...tuning.goals import read_goal

    wanted, aim = load_recipe(recipe or ("gguf" if base else "int8")), read_goal(**asdict(goal))
    settings = Settings(
        data.data,
        run.samples,
        data.length,
        data.columns or (),
        metric=run.metric,
        device=run.own_device,
        cache=run.cache or True,
        tell=note,
        normalize=data.normalize,
    )
    with launched_group():
        plan = tuned_plan(model.named, wanted, aim, base, settings)
        if rank():
            return None
    if output:
        plan.save(output)
    show_plan(plan)
    note(f"Wrote {output}." if output else "Add -o plan.yaml to save the plan.")
    return plan_result(plan)
