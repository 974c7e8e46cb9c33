from pathlib import Path
from typing import Annotated

from typer import Option

from analyzer import QuantplanError

from ...outputs.sets import outputs_for
from ...plans.recipe import load_recipe
from ..console import note
from ..options import DataOptions, ModelOptions, takes_model
from ..plans import plan_result, show_plan
from ..results import Result
from ..run_options import BaseOption, ConverterOption, GoalOptions, RunOptions


@takes_model
def command(
    model: ModelOptions,
    data: DataOptions,
    goal: GoalOptions,
    run: RunOptions,
    recipe: Annotated[
        str | None,
        Option("-r", "--recipe", help="A built-in recipe or a YAML file. Usually int8; with a GGUF option, gguf."),
    ] = None,
    converter: ConverterOption = None,
    base: BaseOption = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write the plan here.")] = None,
) -> Result | None:
    """Measure which layers hurt, and spend a budget on them."""
    from ...execution.ranks import launched_group, rank
    from ...pipeline.job import Settings
    from ...pipeline.tune import tuned_plan
    from ...tuning.goals import read_goal

    if len(sizes := goal.size or []) > 1:
        raise QuantplanError("tune makes one plan. Run it for each size, which reuses the scores, or use quantize.")
    wanted = load_recipe(recipe or ("gguf" if base or converter else "int8"))
    aim = read_goal(size=next(iter(sizes), None), **goal.others())
    settings = Settings(
        data.data,
        Settings.samples_for(run.samples, run.quick),
        data.length,
        data.columns or (),
        metric=run.metric,
        device=run.own_device,
        cache=run.cache or True,
        tell=lambda text: None if rank() else note(text),
        normalize=data.normalize,
        quick=run.quick,
        own_text=run.own_text,
    )
    with launched_group():
        plan = tuned_plan(model.named, wanted, aim, settings, base=base, converter=converter)
        if rank():
            return None
    if output:
        plan.save(output := Path(*outputs_for(output, sizes)))
    show_plan(plan)
    note(f"Wrote {output}." if output else "Add -o plan.yaml to save the plan.")
    return plan_result(plan)
