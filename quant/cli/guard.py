"""No command overwrites one of its own inputs.

Every command is guarded, and declares nothing: -o and --json are outputs, and any other file that is named is an input.
"""

from pathlib import Path

from typer import Context
from typer.core import TyperCommand

from ..outputs.guard import check_outputs, inputs_named_by
from ..plans.recipe import recipe_files

_OUTPUT_FLAGS = {"--output", "--json"}


class GuardedCommand(TyperCommand):
    def invoke(self, ctx: Context) -> object:  # type: ignore[override]
        inputs: dict[Path, str] = {}  # with a word for what each is
        outputs: list[Path] = []
        for parameter in self.params:
            name = parameter.name or ""
            value = ctx.params.get(name)
            if not isinstance(value, str | Path):
                continue
            if _OUTPUT_FLAGS.intersection(parameter.opts):
                outputs.append(Path(value))
            elif "|" not in (parameter.metavar or ""):  # a choice of words names no file
                paths = recipe_files(str(value)) if name == "recipe" else inputs_named_by(name, str(value))
                inputs |= dict.fromkeys(paths, name.partition("_")[0])
        check_outputs(outputs, inputs)
        return super().invoke(ctx)
