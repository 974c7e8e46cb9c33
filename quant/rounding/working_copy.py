"""The one copy of the user's model that a job plans on, transforms and rounds."""

from collections.abc import Sequence

from torch import nn

from analyzer import Facts, Opaque, capture
from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import lacks_weights
from analyzer.passes.blocks import find_blocks

from ..execution.batches import succeeds, without_cache
from ..execution.copies import copy_model
from ..execution.weight_store import Read, fill
from ..planning.planner import plan_for
from ..plans.edits import TransformRecord
from ..plans.plan import Plan
from ..plans.recipe import Recipe
from ..runtime.preparation import check_editable, settle
from ..transforms import Instrument
from ..transforms.core import Subject
from ..transforms.pipeline import replay_on


class WorkingCopy:
    """It shares the original's weights until it must change them, and is captured again only after a change."""

    def __init__(self, original: nn.Module, read: Read, example: Arguments, opaque: Sequence[Opaque] = ()) -> None:
        """`read` gives the original's weights, which may be on the meta device."""
        self.original, self.read, self.opaque = check_editable(original), read, tuple(opaque)
        self.model = copy_model(self.original, share_weights=True).eval()
        self.example = without_cache(self.model, example)
        self.records: list[TransformRecord] = []
        self._subject = Subject(self.model, self.example, None, opaque)
        if lacks_weights(self.model):
            is_one_block = len(find_blocks(self.facts.graph, self.facts.flow).blocks) == 1
            if is_one_block or self.facts.graph.writes_parameters:
                fill(self.model, read)  # it will be in memory anyway, and with real values it may take another path
                self._subject.changed()
        self.rewrites_weights = settle(self._subject)

    @property
    def facts(self) -> Facts:
        return self._subject.facts

    def transform(self, requests: Sequence[TransformRecord], instruments: Sequence[Instrument] = ()) -> None:
        if not requests:
            return
        if any(request.name == "smooth" for request in requests):  # it will write to them
            for parameter in self.model.parameters():
                parameter.data = parameter.data.clone()
        fill(self.model, self.read)
        self.records = replay_on(self._subject, requests, instruments)

    def plan(self, recipe: Recipe) -> Plan:
        """For a recipe whose transforms have been made."""
        return plan_for(self.original, self.facts, recipe, self.records)

    def takes(self, batch: Arguments) -> bool:
        """A capture is the one way to run a model that may have no weights."""
        return succeeds(lambda: capture(self.model, batch, "eager", opaque=self.opaque))
