"""From finished codes to a result in its place: write, check the file, and only then put it there."""

from ..outputs.destination import Destination
from ..outputs.staging import writing
from ..progress import Tell
from ..tuning.costs import rounded
from ..writers.writer import Writer
from .outcome import Outcome
from .steps import Product


def deliver(
    product: Product,
    writer: Writer,
    destination: Destination,
    outcome: Outcome,
    *,
    check: bool,
    is_new_plan: bool,
    tell: Tell,
) -> None:
    """Fills in the outcome."""
    with writing(destination.path):
        outcome.warnings += [*product.warnings, *writer.write(product.model, destination.staged)]
    outcome.size, outcome.float_size = writer.written_size(destination.staged), product.plan.totals.bytes_before
    if check:
        tell(f"Wrote the result. Checking it on {product.trial_data}.")
        _check(product, writer, destination, outcome)
    outcome.blocks = product.streamed.block_count
    outcome.warnings += product.streamed.blockwise.warnings

    with writing(destination.path):
        keeps_plan = destination.stage_plan(product.plan.to_yaml(), is_new_plan)
    if outcome.has_collapsed and destination.has_earlier_result:
        outcome.path = destination.set_aside()
        outcome.warnings.append(f"{destination.path} is left as it was. The collapsed result is {outcome.path}.")
        return
    destination.commit()
    tell(f"The result is {destination.path}" + (f", and its plan {destination.plan_path}." if keeps_plan else "."))


def _check(product: Product, writer: Writer, destination: Destination, outcome: Outcome) -> None:
    found = writer.measure(product.model, destination.staged, product.trial)
    outcome.evaluation, outcome.checked_by, outcome.checked_on = found.evaluation, found.method, product.trial_data
    outcome.float_size = found.float_size or outcome.float_size
    outcome.figures, outcome.runtime_rows = found.figures, found.rows
    outcome.warnings += [*found.warnings, *found.evaluation.warnings]
    if point := product.unmeasured:
        point.damage, point.ran = rounded(found.evaluation.damage), True
