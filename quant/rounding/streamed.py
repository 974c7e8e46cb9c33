"""A model under a plan, with only one block's weights in memory at a time."""

import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import torch

from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import lacks_weights
from analyzer.passes.blocks import find_blocks

from ..execution.digests import data_digest, digest
from ..execution.driver import Driver
from ..execution.ranks import gathered
from ..execution.weight_store import HollowStore, reader_of
from ..plans.plan import Plan
from ..progress import Tell, silent
from ..runtime.activation_state import activation_tensors, restore_activations
from ..runtime.quantization import Quantization
from ..runtime.scopes import install
from .blockwise import Blockwise, smooth
from .calibrator import Calibrator, round_without_data
from .rounded import QuantizedModel, Rounded
from .spool import Spool
from .working_copy import WorkingCopy

_SPOOL = "rounded-"


class StreamedModel:
    """It takes over the working copy, and empties it."""

    def __init__(
        self,
        copy: WorkingCopy,
        plan: Plan,
        batches: Sequence[Arguments],
        workspace: Path,
        model_digest: str,
        device: torch.device | None = None,
        tell: Tell = silent,
        aims: bool = True,
    ) -> None:
        """`batches` are for the `smooth` transform. Rounded weights wait in `workspace`. `aims` is `Calibrator`'s."""
        model, facts = copy.model, copy.facts
        self._workspace, self._tell, self._has_rounded, self.aims = workspace, tell, False, aims
        self.holds_all_weights = not lacks_weights(model)
        if copy.records:
            smooth(Quantization(model, plan, facts), batches)
        first = next(model.parameters(), torch.empty(0))
        self.device = device or (torch.device("cpu") if first.is_meta else first.device)
        read = reader_of(model, copy.read)
        self.store = HollowStore(model, read, self.device)
        self.weight_bytes = sum(each.nbytes for each in model.parameters())
        smoothed_on = data_digest(batches) if copy.records else ""
        self.digest = digest(
            [model_digest, repr(copy.records), smoothed_on, str(facts.graph), self.device.type, f"aims: {aims}"]
        )
        self.quantization = Quantization(model, plan, facts, copy.opaque)
        install(self.quantization)
        self.blockwise = Blockwise(self.quantization, self.store, cuts := find_blocks(facts.graph, facts.flow))
        for name in cuts.entangled:
            if (size := sum(each.nbytes for each in model.get_submodule(name).parameters())) > self.weight_bytes / 2:
                self.blockwise.warn_of_one_block(f"In {name or 'the model'}, layers share state out of sight.", size)

    @property
    def block_count(self) -> int:
        assert self.blockwise.cuts
        return len(self.blockwise.cuts.blocks)

    @property
    def bytes_at_once(self) -> int:
        """The most that the weights take while a block runs."""
        assert self.blockwise.cuts
        cuts, parameters = self.blockwise.cuts, dict(self.quantization.model.named_parameters())
        if self.holds_all_weights or len(cuts.blocks) == 1:
            return self.weight_bytes
        largest = (block.parameters | cuts.glue_parameters for block in cuts.blocks)
        return max(sum(parameters[value.name].nbytes for value in values) for values in largest)

    def key(self, plan: Plan, batches: Sequence[Arguments]) -> str:
        """Stands for all that the rounded weights depend on."""
        layers = [(name, each.model_copy(update={"why": ""})) for name, each in plan.layers.items() if each.quantized]
        products = [(name, each.left, each.right) for name, each in plan.matmuls.items() if each.quantized]
        settings = plan.target, plan.integer_ops, layers, products, plan.shared_inputs
        return digest([self.digest, data_digest(batches), repr(settings)])

    def round(self, plans: Sequence[Plan], batches: Sequence[Arguments]) -> list[Rounded]:
        """In one pass over the data, and going on from what an interrupted run has left. All ranks must call it."""
        keys = [self.key(plan, batches) for plan in plans]
        self._clear_all_but(keys)
        self.quantization.keep_samples(batches)
        spools, calibrated = {}, []
        for key, plan in dict(zip(keys, plans, strict=True)).items():
            self.quantization.configure(plan)
            spools[key] = spool = Spool(self._workspace / f"{_SPOOL}{key}", self.quantization)
            if all(gathered(spool.is_finished)):
                continue
            if batches and (plan.in_need_of_data() or self.quantization.stored_activations()):
                calibrated.append((plan, spool))
            else:
                round_without_data(self.quantization, self.store, spool)
                spool.finish(dict(activation_tensors(self.quantization)), [])
        if calibrated:
            self.blockwise.drive(batches, partial(self._calibrate, calibrated))
        return [Rounded(spools[key], *spools[key].findings()) for key in keys]

    def _calibrate(self, plans: list[tuple[Plan, Spool]], driver: Driver) -> None:
        self.quantization.configure(plans[0][0])
        calibrator = Calibrator(self.quantization, driver, self.aims)
        for plan, spool in plans:
            self.quantization.configure(plan)
            calibrator.add_plan(spool)
        calibrator.run()
        for plan, spool in plans:
            self.quantization.configure(plan)
            warnings = calibrator.finish_plan().warnings
            spool.finish(dict(activation_tensors(self.quantization)), warnings)

    def quantized(self, plan: Plan, rounded: Rounded) -> QuantizedModel:
        """The model as that plan has made it, until the next call."""
        self.quantization.configure(plan)
        restore_activations(self.quantization, lambda name, like: rounded.activations[name].to(like.device, copy=True))
        return QuantizedModel(self.quantization, self.store, rounded.weights)

    def _clear_all_but(self, keys: Collection[str]) -> None:
        """Removes what a run with other settings has left."""
        if not self._has_rounded:
            own, left = {self._workspace / f"{_SPOOL}{key}" for key in keys}, set(self._workspace.glob(f"{_SPOOL}*"))
            for other in left - own:
                shutil.rmtree(other)
            if left & own:
                self._tell("Going on from an interrupted run.")
        self._has_rounded = True
