"""No command overwrites one of its own inputs, or passes one over.

Every command is guarded, and declares nothing. -o, --card and --json are outputs, and any other file is an input.
"""

from pathlib import Path

from typer import Context
from typer.core import TyperCommand

from analyzer import QuantplanError

from ..outputs.declarations import chart_name
from ..outputs.guard import check_outputs, inputs_named_by
from ..outputs.sets import folders_for, outputs_for
from ..plans.recipe import recipe_files

_OUTPUT_FLAGS = {"--card", "--json"}


class GuardedCommand(TyperCommand):
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:  # type: ignore[override]
        if sum(each.partition("=")[0] == "--data" for each in args) > 1:  # only the last would be read
            raise QuantplanError("--data is given more than once. Give one folder, with files of one kind.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Context) -> object:  # type: ignore[override]
        inputs: dict[Path, str] = {}  # with a word for what each is
        outputs: list[Path] = []
        pattern = None
        for parameter in self.params:
            name = parameter.name or ""
            value = ctx.params.get(name)
            if not isinstance(value, str | Path):
                continue
            if _OUTPUT_FLAGS.intersection(parameter.opts):
                outputs.append(Path(value))
            elif "--output" in parameter.opts:
                pattern = str(value)
            elif "|" not in (parameter.metavar or ""):  # a choice of words names no file
                paths = recipe_files(str(value)) if name == "recipe" else inputs_named_by(name, str(value))
                inputs |= dict.fromkeys(paths, name.partition("_")[0])
        results = [] if pattern is None else outputs_for(pattern, ctx.params.get("size") or ())
        if card := ctx.params.get("card"):
            outputs.append(Path(card).parent / chart_name(Path(card).name))
        with folders_for(pattern or "", results, card):
            check_outputs([*map(Path, results), *outputs], inputs)
            return super().invoke(ctx)
