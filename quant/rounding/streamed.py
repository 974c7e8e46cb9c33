"""A model under a plan, with only one block's weights in memory at a time."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

from analyzer import Opaque
from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import lacks_weights
from analyzer.passes.blocks import find_blocks

from ..evaluation import Comparison, Distance, Evaluation, choose_metric
from ..execution.batches import without_cache
from ..execution.copies import copy_model
from ..execution.digests import data_digest, digest, model_digest
from ..execution.driver import Driver, Lane
from ..execution.ranks import gathered, rank
from ..execution.weight_store import HollowStore, Read, fill, reader_of
from ..plans.plan import Plan
from ..runtime.preparation import check_model, transformed
from ..runtime.quantization import Quantization
from ..runtime.runners import Decoding, Float, running
from ..runtime.scopes import install
from ..transforms import Instrument
from .blockwise import Blockwise, smooth
from .calibrator import Calibrator, Findings, round_without_data
from .spool import Spool


class StreamedModel:
    """The user's model is never changed. `read` gives the weights that it has only on the meta device."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        example: Arguments,
        batches: Sequence[Arguments],
        *,
        read: Read | None = None,
        device: torch.device | None = None,
        opaque: Sequence[Opaque] = (),
        instruments: Sequence[Instrument] = (),
    ) -> None:
        """`batches` are for the `smooth` transform, which changes the weights before anything else is done."""
        model = check_model(model, plan)
        read = reader_of(model, read)
        self.example = without_cache(model, example)
        smooths = any(record.name == "smooth" for record in plan.transforms)
        twin = copy_model(model, share_weights=not smooths)
        if plan.transforms:
            fill(twin, read)
        self.facts = transformed(twin, plan, self.example, opaque, instruments)
        cuts = find_blocks(self.facts.graph, self.facts.flow)
        if lacks_weights(twin) and (len(cuts.blocks) == 1 or self.facts.graph.writes_parameters):
            fill(twin, read)  # it will be in memory anyway, and with real values it may take another path
            self.facts = transformed(twin, plan, self.example, opaque)
        if smooths:
            smooth(Quantization(twin, plan, self.facts), batches)

        weights = reader_of(twin, read)
        first = next(twin.parameters(), torch.empty(0))
        self.device = device or (torch.device("cpu") if first.is_meta else first.device)
        # A CPU is slow in half precision.
        self.store = HollowStore(twin, weights, self.device, widen=self.device.type == "cpu")
        self.digest = digest([model_digest(twin, weights, self.facts.graph), self.device.type])
        self.quantization = Quantization(twin, plan, self.facts, tuple(opaque))
        install(self.quantization)
        self.blockwise, self.block_count = Blockwise(self.quantization, self.store, cuts), len(cuts.blocks)

    def key(self, batches: Sequence[Arguments]) -> str:
        """Stands for all that the rounded weights depend on."""
        plan = self.quantization.plan
        layers = [
            (name, each.weight, each.input, each.input_range) for name, each in plan.layers.items() if each.quantized
        ]
        products = [(name, each.left, each.right) for name, each in plan.matmuls.items() if each.quantized]
        settings = plan.target, plan.integer_ops, layers, products, plan.shared_inputs
        return digest([self.digest, data_digest(batches), repr(settings)])

    @contextmanager
    def spool(self, folder: Path | None) -> Iterator[Spool]:
        """The first rank's is kept in the folder. Without one, and on other ranks, it is temporary."""
        if folder is not None and rank() == 0:
            yield Spool(folder, self.quantization)
            return
        with tempfile.TemporaryDirectory(prefix="quantplan-", ignore_cleanup_errors=True) as scratch:
            yield Spool(Path(scratch), self.quantization)

    def quantize(self, batches: Sequence[Arguments], spool: Spool) -> Findings:
        """Fills the spool, and sets the input quantizers."""
        findings = spool.restore()
        if all(gathered(lambda: findings is not None)) and findings is not None:
            return findings
        if batches and (self.quantization.plan.in_need_of_data() or self.quantization.stored_activations()):
            findings = self.blockwise.drive(batches, lambda driver: Calibrator(self.quantization, driver, spool).run())
        else:
            round_without_data(self.quantization, self.store, spool)
            findings = Findings([], [], [])
        spool.finish(findings)
        return findings

    def compare(self, batches: Sequence[Arguments], spool: Spool, metric: str | Distance) -> Evaluation:
        """The quantized model against the float one, side by side through the blocks."""

        def work(driver: Driver) -> Evaluation:
            comparison, float_lane, quantized_lane = None, Lane(), Lane()
            with driver.through("Comparing with the float model") as blocks:
                for block in blocks:
                    reading = Decoding(self.quantization, spool.get)
                    for position, batch in driver.each_batch(block):
                        with driver.forgetting(block), running(Float(self.quantization)):
                            expected = driver.run(block, float_lane, position, batch)
                        with driver.forgetting(block), running(reading):
                            found = driver.run(block, quantized_lane, position, batch)
                        if block is driver.blocks[-1]:
                            comparison = comparison or Comparison(choose_metric(metric, expected, self.facts))
                            comparison.add(found, expected)
            assert comparison
            return comparison.result()

        measure = partial(self.blockwise.drive, batches, work)
        return (
            spool.evaluation(digest([data_digest(batches), metric]), measure) if isinstance(metric, str) else measure()
        )
