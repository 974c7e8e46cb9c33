"""Carries out whole plans as `apply` would, and measures them on the data that was kept aside."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..evaluation import MetricChoice
from ..execution.division import Samples
from ..execution.ranks import by_first_rank
from ..plans.plan import Plan
from ..rounding.rounded import Rounded
from ..rounding.side_by_side import SideBySide
from ..rounding.streamed import StreamedModel
from ..writers.writer import Writer
from .scores import Scores

_MAX_BYTES_HELD = 2**27


class WholeRuns:
    """It keeps what it has rounded, so that the plan which wins need not be rounded again."""

    def __init__(
        self, model: StreamedModel, samples: Samples, metric: MetricChoice, scores: Scores, are_cheap: bool
    ) -> None:
        self._model, self._samples, self._scores = model, samples, scores
        self._trial = SideBySide(model.blockwise, samples.aside, metric)
        self.are_cheap = are_cheap
        self.scores_were_kept = bool(scores.plans)  # and have been held against a whole run before
        self.compared: set[str] = set()  # the plans whose damage on the data kept aside has been looked at
        self._rounded: dict[str, Rounded] = {}

    @property
    def metric_name(self) -> str:
        return self._scores.metric

    @contextmanager
    def in_a_row(self) -> Iterator[None]:
        """A small model keeps its weights in place from one cheap run to the next."""
        is_small = self.are_cheap and self._model.weight_bytes <= _MAX_BYTES_HELD
        names = [name for name, _ in self._model.quantization.model.named_parameters()] if is_small else []
        with self._model.store.loaded(names):
            yield

    def known(self, plan: Plan) -> float | None:
        if (key := self._key(plan)) in self._scores.plans:
            self.compared.add(key)
        return self._scores.plans.get(key)

    def damage(self, plan: Plan) -> float:
        """All ranks must call it."""
        self.compared.add(key := self._key(plan))
        if key not in self._scores.plans:
            model = self._model.quantized(plan, self._round(plan))
            self._scores.add_plan(key, by_first_rank(lambda: self._trial.decoding(model.weight).damage))
        return self._scores.plans[key]

    def time(self, writer: Writer, plan: Plan) -> float:
        """On the writer's runtime, as a share of the float model's. All ranks must call it."""
        model = self._model.quantized(plan, self._round(plan))
        return by_first_rank(lambda: writer.time(model, self._samples.aside))

    def size(self, writer: Writer, plan: Plan) -> int:
        """Of the file, once it is written. All ranks must call it."""
        model = self._model.quantized(plan, self._round(plan))
        return by_first_rank(lambda: writer.trial_size(model))

    def rounded(self, plan: Plan) -> Rounded | None:
        """If it has been carried out."""
        return self._rounded.get(self._key(plan))

    def _round(self, plan: Plan) -> Rounded:
        if (key := self._key(plan)) not in self._rounded:
            [self._rounded[key]] = self._model.round([plan], self._samples.fit)
        return self._rounded[key]

    def _key(self, plan: Plan) -> str:
        return self._model.key(plan, self._samples.fit)
