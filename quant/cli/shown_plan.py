"""The options with which `draw` and `report` choose what they show."""

from pathlib import Path
from typing import Annotated

from typer import Option

from analyzer import QuantplanError

from ..plans.plan import Plan, load_plan
from ..plans.recipe import Recipe, load_recipe

PlanOption = Annotated[Path | None, Option("--plan", metavar="FILE", help="The plan to show.")]
InsteadOption = Annotated[
    str | None, Option("-r", "--recipe", help="Without --plan, the recipe to plan by. The default is int8.")
]
ModuleOption = Annotated[str | None, Option(metavar="NAME", help="Draw only what is inside this module.")]
SamplesOption = Annotated[int, Option(min=1, help="How many inputs to take from DATA.")]


def load_choice(plan: Path | None, recipe: str | None) -> tuple[Plan | None, Recipe | None]:
    """Before the model, which is slow to load."""
    if plan and recipe:
        raise QuantplanError("--plan and --recipe cannot go together. Drop one.")
    return load_plan(plan) if plan else None, load_recipe(recipe) if recipe else None
