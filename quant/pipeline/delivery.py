"""From finished codes to a result in its place: write, check the file, and only then put it there."""

from pathlib import Path

from analyzer.errors import listed

from ..outputs.declarations import CARD
from ..outputs.destination import Destination, FolderDestination
from ..outputs.staging import writing
from ..progress import Tell
from ..tuning.costs import rounded
from ..writers.writer import FileCheck, Writer
from .card import Card, check_card
from .outcome import Outcome
from .steps import Product


class Delivery:
    """Of all the results of one job."""

    def __init__(self, writer: Writer, check: bool, is_new_plan: bool, tell: Tell) -> None:
        self._writer, self._check, self._is_new_plan, self._tell = writer, check, is_new_plan, tell
        self._card = Card(writer)
        self._in_place: list[Outcome] = []

    def deliver(self, product: Product, destination: Destination, outcome: Outcome) -> None:
        """Fills in the outcome."""
        writer, staged = self._writer.at(destination.path), destination.staged
        model = product.streamed.quantized(product.plan, product.rounded)
        with writing(destination.path):
            outcome.warnings += [*product.rounded.warnings, *writer.write(product.saved or model, staged)]
        outcome.size, outcome.float_size = writer.written_size(staged), product.plan.totals.bytes_before
        if self._check:
            self._tell(f"Wrote the result. Checking it on {product.trial_data}.")
            _record(writer.measure(staged, product.trial), product, outcome)
        outcome.calibrated_on, outcome.blocks = product.calibration, product.streamed.block_count
        outcome.warnings += product.streamed.blockwise.warnings
        self._put_in_place(destination, writer.written_files(staged), outcome)
        outcome.path = outcome.files[0]

    def write_card(self, path: Path) -> None:
        """Of the results that are in their places."""
        if not self._in_place:
            self._tell(f"No result is in its place, so {path} is not written.")
            return
        check_card(path)
        self._in_place[-1].warnings += self._card.write(path, self._in_place, path.parent)
        licence = "" if "license" in self._card.lineage.inherited else " The source names no licence, so add one there."
        self._tell(f"The card is {path}.{licence}")

    def _put_in_place(self, destination: Destination, files: list[Path], outcome: Outcome) -> None:
        outcome.files = list(map(destination.final, files))
        is_folder = isinstance(destination, FolderDestination)
        with writing(destination.path):
            keeps_plan = destination.stage_plan(outcome.plan.to_yaml(), self._is_new_plan)
            if destination.takes_card:
                outcome.warnings += self._card.write(destination.staged / CARD, [outcome], destination.path)
            elif is_folder:
                self._tell(f"{destination.path / CARD} is yours, so it stays as it is. For a new card, remove it.")
        if outcome.has_collapsed and destination.has_earlier_result:
            outcome.files = destination.set_aside(files)
            outcome.warnings.append(
                f"{destination.path} is left as it was. The collapsed result is {outcome.files[0]}."
            )
            return
        destination.commit()
        self._in_place.append(outcome)
        names = listed(map(str, outcome.files[:1] if is_folder else outcome.files))
        self._tell(f"The result is {names}" + (f", and its plan {destination.plan_path}." if keeps_plan else "."))


def _record(found: FileCheck, product: Product, outcome: Outcome) -> None:
    outcome.evaluation, outcome.checked_by, outcome.checked_on = found.evaluation, found.method, product.trial_data
    outcome.float_size = found.float_size or outcome.float_size
    outcome.figures, outcome.runtime_rows = found.figures, found.rows
    outcome.warnings += [*found.warnings, *found.evaluation.warnings]
    if point := product.unmeasured:
        point.damage, point.ran = rounded(found.evaluation.damage), True
