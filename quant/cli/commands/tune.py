from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ...files import cache_folder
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
    from ...execution.division import with_those_aside
    from ...execution.ranks import launched_group, rank
    from ...tuning.goals import read_goal
    from ...tuning.search import Tuning

    wanted = load_recipe(recipe or ("gguf" if base else "int8"))
    aim = read_goal(**asdict(goal))
    run.check()
    source = model.load(weights_matter=True, lazy=True)
    tuning = Tuning(source, wanted, aim, base=base)
    batches = data.read(source, with_those_aside(run.samples), run.own_device)
    with launched_group():
        plan = tuning.run(batches, run.metric, run.cache or cache_folder(), run.own_device, tell=note)
        if rank():
            return None
    if output:
        plan.save(output)
    show_plan(plan)
    note(f"Wrote {output}." if output else "Add -o plan.yaml to save the plan.")
    return plan_result(plan)
