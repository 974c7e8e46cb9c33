"""Runs a model one block at a time, over all the data.

Each run calls the model itself, so its own code makes the masks, positions and other inputs of the block. The blocks
before it are not computed: they give what they gave last time, and do to their arguments what they did then. The run
stops as soon as the block has returned. A batch that lacks one of the example's inputs may pass blocks by.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, map_tensors, tensors_in
from analyzer.errors import OutOfMemory, brief
from analyzer.passes.blocks import Block, Cuts

from ..progress import Progress
from .batches import evaluating, run_batch
from .interceptor import Forward
from .lanes import PASSED_BY, Lane, Returned, Visit
from .proof import Sketch, agree, has_nan, sketch
from .shared_state import ArgumentWatch, HiddenState
from .shelf import Shelf
from .snapshot import Caches, Snapshot
from .weight_store import WeightStore, stand_in

_MAX_STAND_INS = 8  # shapes


class UnexpectedPath(QuantplanError):
    """The model did not run as it did when the cuts were found."""


class Diverged(UnexpectedPath):
    """A block got other inputs than in the plain model. A stand-in for a result that was let go may be the cause."""


class KeepsState(UnexpectedPath):
    """A block wrote to something other than its arguments, so one batch proves nothing about the others."""


class _Done(BaseException):
    """Ends a run. It is no Exception, so that the model cannot catch it."""


class Driver:
    """`carry(old, new)` is told of each copy that is made of an activation."""

    def __init__(
        self,
        model: nn.Module,
        cuts: Cuts,
        batches: Iterable[Arguments],
        store: WeightStore,
        carry: Callable[[Tensor, Tensor], None],
        shelf: Shelf,
    ) -> None:
        self.model, self.blocks, self.store, self._carry = model, cuts.blocks, store, carry
        self.shelf, self._inputs = shelf, cuts.inputs
        self.batches, self._holds_batches = batches, False
        if len(self.blocks) > 1:
            self.hold_batches()
        self._modules = [model.get_submodule(block.module) for block in self.blocks]
        self._own = [_parameter_names(block, module) for block, module in zip(self.blocks, self._modules, strict=True)]
        outside = dict(model.named_parameters(remove_duplicate=False)).keys() - set().union(*self._own)
        self._glue = outside | {value.name for value in cuts.glue_parameters}
        self._readers: dict[str, list[Block]] = defaultdict(list)
        for block, names in zip(self.blocks, self._own, strict=True):
            for name in names - self._glue:
                self._readers[name].append(block)
        self._visit: Visit | None = None
        self._plain: list[Sketch] | None = None  # while the plain model runs
        self._expected: dict[tuple[int, int], Sketch] = {}  # by batch and block, until the run has been held to it
        self._may_pass_by = False  # on the batch that is running
        self._watches_state = len(self.blocks) > 1
        self._state: tuple[Block, HiddenState] | None = None  # of the latest block, before it ran
        self._tick: Callable[[], None] = _nothing
        self._stand_ins: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        self.device = next(model.parameters(), torch.empty(0)).device

    @property
    def is_due(self) -> bool:
        """Whether the run has passed the earlier blocks. Until then it only repeats the glue, in part on stand-ins."""
        return self._visit is None or self._visit.reached >= self._visit.block.index

    @property
    def is_proved(self) -> bool:
        return not self._expected

    def hold_batches(self) -> None:
        """A loader may give another order each time, and a lane goes by position."""
        if not self._holds_batches:
            self.batches, self._holds_batches = [batch.map(self.shelf.keep) for batch in self.batches], True

    def hold_to_plain_model(self, every_batch: bool) -> None:
        """Runs the model from end to end on all batches, or on the first that has each set of inputs.

        Each block's weights are put in as it comes. The first run of each block on such a batch must then give the
        same, so it must be in float.
        """
        if len(self.blocks) == 1:
            return
        self._watches_state = not every_batch
        tried: set[frozenset[str]] = set()
        with self.opened():
            for position, batch in enumerate(self.batches):
                if every_batch or frozenset(batch.kwargs) not in tried:
                    tried.add(frozenset(batch.kwargs))
                    self._expected |= {(position, index): each for index, each in enumerate(self._run_plainly(batch))}

    def _run_plainly(self, batch: Arguments) -> list[Sketch]:
        sketches: list[Sketch] = []
        self._plain = sketches
        try:
            output = self._run(batch)
        finally:
            self._plain = None
        if len(sketches) != len(self.blocks):
            raise self._unexpected(f"it never called {self.blocks[len(sketches)].module}")
        return [*sketches[:-1], sketch(output)]

    @contextmanager
    def through(self, description: str, passes: int = 1, backwards: bool = False) -> Iterator[Iterator[Block]]:
        """Gives each block in turn, with its weights in place. Afterwards the model has forgotten what it cached.

        `passes` says how often each block will go over the data, for the time that is left.
        """
        blocks = self.blocks[::-1] if backwards else self.blocks
        with self.opened(), Progress(description, sum(map(_cost, blocks))) as progress, ExitStack() as loading:

            def each() -> Iterator[Block]:
                for block, done in zip(blocks, accumulate(map(_cost, blocks)), strict=True):
                    loading.enter_context(self.loaded(block))
                    step = _cost(block) / passes / len(self.batches) if isinstance(self.batches, list) else 0
                    self._tick = partial(progress.advance, step)
                    yield block
                    loading.close()
                    progress.reach(done)

            yield each()
        self._tick = _nothing

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Makes the model ready to run in blocks."""
        snapshot = Snapshot(self.model, contents=False)
        if len(self.blocks) > 1:
            for module in set(self._modules):
                vars(module)["forward"] = _Gate(module, self)
        try:
            with evaluating(self.model), self.store.loaded(self._glue):
                yield
        finally:
            snapshot.restore()
            self._state = None

    def first_reader(self, names: Iterable[str]) -> Block:
        """No block before it reads these parameters."""
        return min((self._readers.get(name, self.blocks)[0] for name in names), key=lambda block: block.index)

    def last_reader(self, names: Iterable[str]) -> Block:
        """The block after which these parameters have met all the data."""
        return max((self._readers.get(name, self.blocks)[-1] for name in names), key=lambda block: block.index)

    def parameters_of(self, block: Block) -> set[str]:
        """All that must be in place while it runs."""
        return self._own[block.index] | self._glue

    def loaded(self, block: Block) -> AbstractContextManager[None]:
        return self.store.loaded(self._own[block.index])

    def each_batch(self, block: Block, start: int = 0, step: int = 1) -> Iterator[tuple[int, Arguments]]:
        """A model may cache what it made from its weights, so each pass over the data starts from the same state."""
        caches = Caches(self._modules[block.index])
        for position, batch in islice(enumerate(self.batches), start, None, step):
            yield position, batch
            self._tick()
        caches.restore()

    @contextmanager
    def forgetting(self, block: Block) -> Iterator[None]:
        """For lanes that take turns, so that none finds what another has cached."""
        caches = Caches(self._modules[block.index])
        yield
        caches.restore()

    def run(self, block: Block, lane: Lane, position: int, batch: Arguments, keep: bool = True) -> Any:
        """Runs a block on one batch. For the last block, returns the model's output."""
        visit = self.visit(block, lane, position, batch)
        if keep and block is not self.blocks[-1]:
            self._keep(visit, lane)
        return visit.result

    def visit(self, block: Block, lane: Lane, position: int, batch: Arguments, takes_gradients: bool = False) -> Visit:
        self._visit = visit = Visit(block, lane.results.setdefault(position, {}), takes_gradients)
        visit.expected = self._expected.get((position, block.index))
        try:
            with torch.set_grad_enabled(takes_gradients), suppress(_Done):
                visit.result = self._run(batch)
                if len(self.blocks) > 1 and visit.reached != len(self.blocks):
                    raise self._unexpected(f"it never called {self.blocks[visit.reached].module}")
        except (UnexpectedPath, OutOfMemory):
            raise
        except QuantplanError as fault:
            # The plain model has run this batch, or the fault lies where only the driver's results are used.
            is_ours = fault.__cause__ and (visit.expected is not None or (block.index and not visit.is_inside))
            if is_ours or visit.has_met_a_stand_in():
                raise Diverged(f"Block by block, the model fails with {brief(fault.__cause__ or fault)}.") from fault
            raise
        finally:
            self._visit = None
        self._check(visit)
        self._expected.pop((position, block.index), None)
        return visit

    def _run(self, batch: Arguments) -> Any:
        self._may_pass_by = bool(self._inputs and self._inputs - dict(batch.named_tensors(self.model)).keys())
        return run_batch(self.model, batch.for_model(self.model))

    def _check(self, visit: Visit) -> None:
        name = visit.block.module
        if visit.has_stand_ins and (visit.result is None or has_nan(visit.result)) and visit.has_met_a_stand_in():
            raise Diverged(f"On some batches, {name} needs a result that it did not need on the example.")
        if visit.expected is not None and not agree(sketch(visit.result), visit.expected):
            raise Diverged(f"Run by itself, {name} gives another result than it does in the whole model.")
        if self._state and self._state[1].has_changed():
            raise KeepsState(f"{name} keeps state outside its arguments.")

    def stop(self) -> None:
        """Ends the run early and without a result, unless the proof needs that."""
        if self._visit and self._visit.expected is None:
            raise _Done

    def call_block(self, gate: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._plain is not None:
            return self._call_plainly(self._plain, gate, args, kwargs)
        visit = self._visit
        if visit is None or visit.is_inside:
            return gate.__wrapped__(*args, **kwargs)
        block = self._next_block(visit.reached, gate)
        visit.reached = block.index + 1
        if block.index > visit.block.index:
            visit.result = PASSED_BY
            raise _Done
        if block is not visit.block:
            result, effects, has_run = map_tensors(visit.known[block.index], lambda kept: self._given(kept, visit))
            if not has_run:
                raise self._unexpected(f"it calls {block.module} only at times")
            if effects.repeat((args, kwargs)):
                self._stand_ins.clear()  # one may have been written to
            return result
        if self._watches_state and not (self._state and self._state[0] is block):
            self._state = block, HiddenState(gate.module)
        visit.is_inside, visit.arguments, watch = True, (args, kwargs), ArgumentWatch((args, kwargs))
        result = gate.__wrapped__(*args, **kwargs)
        visit.is_inside, visit.gave_nan = False, visit.has_stand_ins and has_nan(result)
        if block is self.blocks[-1]:
            return result
        if len(tensors_in(result)) != len(block.needed_until):
            raise self._unexpected(f"{block.module} returned another number of tensors")
        visit.result = Returned(result, watch.effects())
        raise _Done

    def _call_plainly(
        self, sketches: list[Sketch], gate: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._plain, watch = None, ArgumentWatch((args, kwargs))  # what the block calls is no block
        block = self._next_block(len(sketches), gate)
        sketches += [sketch(PASSED_BY)] * (block.index - len(sketches))
        with self.loaded(block):
            result = gate.__wrapped__(*args, **kwargs)
        sketches.append(sketch(Returned(result, watch.effects())))
        self._plain = sketches
        return result

    def _next_block(self, start: int, gate: Forward) -> Block:
        end = len(self.blocks) if self._may_pass_by else start + 1
        for block in self.blocks[start:end]:
            if gate.module is self._modules[block.index]:
                return block
        raise self._unexpected("it called its modules in another order")

    def _given(self, kept: Tensor, visit: Visit) -> Tensor:
        """A copy, since the model may write to it."""
        if kept.is_meta:
            visit.has_stand_ins = True
            if (key := (kept.shape, kept.dtype)) not in self._stand_ins:
                self._stand_ins = dict(list(self._stand_ins.items())[-_MAX_STAND_INS:])
                self._stand_ins[key] = stand_in(*key, self.device).clone()
            return self._stand_ins[key].detach()
        if kept not in visit.given:
            source = kept
            if visit.takes_gradients and kept.is_floating_point():
                source = visit.leaves[kept] = kept.detach().requires_grad_()
            visit.given[kept] = source.to(self.device, copy=True)
            self._carry(kept, visit.given[kept])
        return visit.given[kept]

    def _keep(self, visit: Visit, lane: Lane) -> None:
        # A block may hand on what it was given, such as a position bias, and one copy of that is enough.
        kept = {given: old for old, given in visit.given.items() if given._version == 0}
        for tensor in tensors_in(visit.result):
            if tensor not in kept:
                kept[tensor] = self.shelf.keep(tensor)
                self._carry(tensor, kept[tensor])
        visit.known[visit.block.index] = map_tensors(visit.result, kept.__getitem__)
        if lane.keeps_all:
            return
        for block in self.blocks[: visit.block.index + 1]:
            if visit.block.index in block.needed_until:
                visit.known[block.index] = _without_the_spent(visit.known[block.index], block, visit.block.index)

    def _unexpected(self, what: str) -> UnexpectedPath:
        return UnexpectedPath(f"The model takes another path on some batches than on the example: {what}.")


class _Gate(Forward):
    def __init__(self, module: nn.Module, driver: Driver) -> None:
        super().__init__(module, vars(module).get("forward"))
        self.driver = driver

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.driver.call_block(self, args, kwargs)


def _nothing() -> None:
    pass


def _without_the_spent(returned: Returned, block: Block, now: int) -> Returned:
    """Only the shapes stay of the results that no later block needs."""
    needs = iter(block.needed_until)
    result = map_tensors(returned.result, lambda tensor: tensor if next(needs) > now else tensor.to("meta"))
    return returned._replace(result=result)


def _parameter_names(block: Block, module: nn.Module) -> set[str]:
    """Also those that the first batch did not reach, such as an expert's."""
    held = module.named_parameters(block.module, remove_duplicate=False)
    return {name for name, _ in held} | {value.name for value in block.parameters}


def _cost(block: Block) -> int:
    return 1 + block.macs
