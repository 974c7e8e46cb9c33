"""Carries out whole plans as `apply` would, and measures them on the data that was kept aside."""

import shutil
from pathlib import Path

from analyzer.capture.inputs import Arguments

from ..evaluation import Distance
from ..execution.division import Samples
from ..execution.ranks import gathered, rank
from ..plans.plan import Plan
from ..rounding.spool import is_finished, tuned_folder
from ..rounding.streamed import StreamedModel
from ..writers.writer import QuantizedModel, Writer
from .scores import Scores


class WholeRuns:
    """A costly run leaves its rounded weights in the cache, so that `apply` need not round them again."""

    def __init__(
        self,
        model: StreamedModel,
        samples: Samples,
        metric: str | Distance,
        scores: Scores,
        cache: Path | None,
        are_cheap: bool,
    ) -> None:
        self._model, self._samples, self._metric, self._scores = model, samples, metric, scores
        self.are_cheap = are_cheap
        self.scores_were_kept = bool(scores.plans)  # and have been held against a whole run before
        self._cache = None if self.are_cheap else cache
        self._left: set[Path] = set()

    @property
    def metric_name(self) -> str:
        return self._scores.metric

    def known(self, plan: Plan) -> float | None:
        return self._scores.plans.get(self._key(plan))

    def damage(self, plan: Plan) -> float:
        """All ranks must call it."""
        if (key := self._key(plan)) not in self._scores.plans:
            model, folder = self._model, self._cache and tuned_folder(self._cache, key)
            self._left |= {folder} if folder else set()
            with model.spool(folder) as spool:
                model.quantize(self._samples.fit, spool)
                damages = gathered(
                    lambda: model.compare(self._samples.aside, spool, self._metric).damage if rank() == 0 else 0.0
                )
            self._scores.add_plan(key, damages[0])
        return self._scores.plans[key]

    def time(self, writer: Writer, example: Arguments, plan: Plan) -> float:
        """On the writer's runtime, as a share of the float model's. All ranks must call it."""
        model, key = self._model, self._key(plan)
        folder = self._cache and tuned_folder(self._cache, key)
        self._left |= {folder} if folder else set()
        with model.spool(folder) as spool:
            model.quantize(self._samples.fit, spool)
            quantized = QuantizedModel(model.quantization, model.store, spool.get, example)
            return gathered(lambda: writer.time(quantized, self._samples.aside) if rank() == 0 else 0.0)[0]

    def keep_only(self, plan: Plan) -> None:
        """The cache holds the weights of one plan at a time, since each set is as large as a quantized model."""
        if self._cache and self._left and rank() == 0:
            chosen = tuned_folder(self._cache, self._key(plan))
            for folder in self._cache.glob(tuned_folder(Path(), "*").name):
                if folder != chosen and (folder in self._left or is_finished(folder)):
                    shutil.rmtree(folder, ignore_errors=True)

    def _key(self, plan: Plan) -> str:
        self._model.quantization.configure(plan)
        return self._model.key(self._samples.fit)
