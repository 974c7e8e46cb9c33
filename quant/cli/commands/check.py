from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from analyzer import QuantplanError
from analyzer.errors import suggest

from ...backends.checker import read
from ...backends.replay import KINDS
from ...backends.toolkits import NAMES
from ..console import say, warn
from ..options import FrontendOption, ModelOptions, NoWeightsOption, takes_model
from ..results import Result


@takes_model
def command(
    model: ModelOptions,
    file: Annotated[str, Argument(metavar="FILE", help="A plan, a recipe, a toolkit's file or a config.json.")],
    toolkit: Annotated[
        str | None, Option("--as", metavar="|".join(NAMES), help="Whose file it is. Usually its keys tell.")
    ] = None,
    allow: Annotated[
        list[str] | None, Option(metavar="KIND", help="Pass over findings of this kind, such as head. Repeatable.")
    ] = None,
    frontend: FrontendOption = "auto",
    no_weights: NoWeightsOption = False,
) -> Result:
    """Find the mistakes in a plan or a toolkit's recipe. The exit status is 1 if there are any."""
    for kind in allow or ():
        if kind not in KINDS:
            raise QuantplanError(f"--allow: no finding is of kind {kind!r}.{suggest(kind, KINDS)}")
    reading = read(file, toolkit)
    source = model.load(no_weights=no_weights)
    verdict = reading.judge(source.model, source.example, frontend)
    findings = [finding for finding in verdict.findings if finding.kind not in (allow or ())]
    for text in verdict.warnings:
        warn(text)
    for finding in findings:
        say(f"{finding}\n")
    say(f"{len(findings) or 'No'} finding{'s' * (len(findings) != 1)} in {file}.", "bold")
    return {"findings": list(map(asdict, findings)), "warnings": verdict.warnings, "exit_status": int(bool(findings))}
