import os
from pathlib import Path
from typing import Annotated

from typer import Option

from ...files import check_writable
from ...planning.measured import Measured
from ...planning.recipe import load_recipe
from ...planning.summary import in_bytes
from ..console import note, say, table
from ..options import ModelOptions, RecipeOption, takes_model
from ..plans import show_plan


@takes_model
def command(
    model: ModelOptions,
    data: Annotated[str, Option("--data", metavar="DATA", help="Images, text, arrays or file.py:factory. No labels.")],
    recipe: RecipeOption = "int8",
    weight_bits: Annotated[float | None, Option(help="Goal: at most these bits per weight, on average.")] = None,
    float_macs: Annotated[float | None, Option(help="Goal: at most this share of MACs in float, from 0 to 1.")] = None,
    max_kl: Annotated[float | None, Option(help="Goal: the smallest model with at most this damage.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write the plan here.")] = None,
    samples: Annotated[int, Option(help="How many samples of DATA to use.")] = 64,
    metric: Annotated[str, Option(metavar="auto|kl|error|cosine|boxes", help="What judges the damage.")] = "auto",
    cache: Annotated[Path | None, Option(metavar="FOLDER", help="Keep scores here, not in ~/.cache/quantplan.")] = None,
    device: Annotated[str | None, Option(help="Where to run, such as cuda or mps.")] = None,
) -> None:
    """Measure which layers hurt, and spend a budget on them."""
    from ...tuning.goals import read_goal

    goal = {"weight_bits": weight_bits, "float_macs": float_macs, "max_kl": max_kl}
    read_goal(**goal)
    wanted = load_recipe(recipe)
    if output:
        check_writable(output)

    from ...runtime.sharding import launched_group, rank
    from ...sources.data import read_batches
    from ...tuning import tune

    if device == "cuda":  # under torchrun, each rank has a GPU of its own
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    source = model.load(weights_matter=True)
    batches = read_batches(data, source, samples)
    with launched_group():
        plan = tune(source.model, batches, wanted, **goal, metric=metric, cache=cache or True, device=device)  # type: ignore[arg-type]
        if rank():
            return
    if output:
        plan.save(output)
    show_plan(plan)
    assert plan.measured
    _show_result(plan.measured)
    if metric == "auto" and plan.measured.metric == "KL":
        note("The output was read as logits. If it is something else, such as a regression, add --metric error.")
    note(f"Wrote {output}." if output else "Add -o plan.yaml to save the plan.")


def _show_result(measured: Measured) -> None:
    say()
    table(
        ("plan", "weight bits", "float MACs", "size", f"{measured.metric} on data kept aside"),
        [
            (name, f"{point.weight_bits:.2f}", f"{point.float_macs:.1%}", in_bytes(point.bytes), f"{point.damage:.3g}")
            for name, point in (("tuned", measured.tuned), ("uniform", measured.uniform))
            if point
        ],
    )
    if measured.tuned == measured.uniform:
        note("Nothing that was tried beat the uniform plan, so this is that plan.")
