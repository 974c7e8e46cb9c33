"""A plan's weights, sorted by the block after which they are rounded and by the input that they read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from analyzer.passes.blocks import Block

from ..calibration.observing import Balancing, balancing_of
from ..execution.driver import Driver
from ..execution.ranks import by_first_rank, gathered, rank, ranks
from ..formats.tensor import QuantizedTensor
from ..runtime.nearest import Nearest
from ..runtime.quantization import PreparedLayer, Quantization
from ..runtime.quantizers import WeightQuantizer
from .sightings import Stage
from .spool import Spool
from .statistics import source_of, width_of
from .weights import wants_statistics

Filling = Spool | dict[str, QuantizedTensor]  # gets the rounded weights, by the names that they have in a checkpoint


class Task(NamedTuple):
    """One weight of one plan."""

    name: str  # in a checkpoint
    parameter: str
    quantizer: WeightQuantizer
    layer: PreparedLayer  # whose input tells how to round it
    readers: list[tuple[str, str]]  # each layer that has it, and that layer's name for it
    balancing: Balancing | None


@dataclass(eq=False)
class Group:
    """One plan's weights that read one source. They are rounded as one, so that a resumed run gives the same bits."""

    source: str
    tasks: list[Task]
    nearest: Nearest
    rounded: Filling
    is_missing: bool  # there, for the first rank
    is_aimed: bool = False

    @property
    def layer(self) -> PreparedLayer:
        return self.tasks[0].layer

    @property
    def wants_statistics(self) -> bool:
        return any(wants_statistics(task.quantizer) for task in self.tasks)

    def keep(self, tensors: Sequence[QuantizedTensor]) -> None:
        for task, tensor in zip(self.tasks, tensors, strict=True):
            self.rounded[task.name] = tensor.to("cpu")


Groups = dict[Block, list[Group]]


def groups_of(
    quantization: Quantization, driver: Driver, rounded: Filling, stages: Mapping[Block, list[Stage]]
) -> Groups:
    """Of the plan that the model is set to. Those in the `stages` are aimed. All ranks must call it."""
    tasks: dict[tuple[Block, str], list[Task]] = defaultdict(list)
    for task in _tasks(quantization):
        # A tied weight waits for the last block that reads it.
        tasks[driver.last_reader(name for _, name in task.readers), source_of(task.layer)].append(task)
    missing = by_first_rank(lambda: [any(task.name not in rounded for task in each) for each in tasks.values()])
    nearest = Nearest(quantization, driver.store.current)
    groups: Groups = defaultdict(list)
    for ((block, source), own), is_missing in zip(tasks.items(), missing, strict=True):
        group = Group(source, own, nearest, rounded, is_missing)
        group.is_aimed = group.wants_statistics and any(source in stage for stage in stages.get(block, ()))
        groups[block].append(group)
    return groups


def exchange(groups: list[Group], work: Callable[[], list[Group]]) -> None:
    """Runs `work` on every rank. It returns those of the groups whose weights this rank has for the others."""

    def to_send() -> dict[int, list[QuantizedTensor]]:
        done = work()
        if ranks() == 1:
            return {}
        return {groups.index(group): [group.rounded[task.name] for task in group.tasks] for group in done}

    for sender, sent in enumerate(gathered(to_send)):
        if sender != rank():
            for index, tensors in sent.items():
                groups[index].keep(tensors)


def _tasks(quantization: Quantization) -> Iterator[Task]:
    for quantizer, weight in quantization.stored_weights().items():
        layer = max(weight.layers, key=width_of)  # a tied weight goes by its product
        readers = [
            (each.name, name) for each in weight.layers for name, own in each.weights.items() if own is quantizer
        ]
        yield Task(weight.name, weight.parameter, quantizer, layer, readers, balancing_of(quantization, layer.balancer))
