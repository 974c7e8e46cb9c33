"""Which experts of a stack the data has reached."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from torch import Tensor

from ..execution.interceptor import Call, op_of
from ..runtime.quantization import PreparedLayer


class ExpertVisits:
    def __init__(self) -> None:
        self._idle: dict[str, set[int]] = {}  # by layer

    def add(self, layer: PreparedLayer, call: Call) -> None:
        if layer.place.kind != "experts" or not layer.weights:
            return
        shape = next(iter(layer.place.weights.values())).shape
        if idle := self._idle.setdefault(layer.name, set(range(shape[0]))):
            idle.difference_update(_used(call, shape))

    def never_reached(self) -> list[str]:
        """Such as `mlp.experts [1, 3]`. The stacks of one module are named once."""
        idle: dict[str, set[int]] = defaultdict(set)
        for name, experts in self._idle.items():
            idle[name.rpartition(".")[0] or name] |= experts
        return [f"{name} {sorted(experts)}" for name, experts in idle.items() if experts]


def _used(call: Call, shape: tuple[int, ...]) -> Iterator[int]:
    """A call that shows no choice, such as one product with the whole stack, counts for all of them."""
    whole_numbers = [each for each in call.tensors if not each.is_floating_point() and each.shape == shape[:1]]
    slices = [each for each in call.tensors if _is_one_expert(each, shape)]
    if "grouped_mm" in op_of(call.func).name and whole_numbers:
        ends = whole_numbers[0].tolist()  # of each expert's run of tokens
        yield from (expert for expert, end in enumerate(ends) if end > (ends[expert - 1] if expert else 0))
    elif slices:
        yield int(slices[0].storage_offset()) // prod(shape[1:])
    else:
        yield from range(shape[0])


def _is_one_expert(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether it is a view of one expert's share of a whole stack's memory."""
    return tensor.numel() == prod(shape[1:]) and tensor.untyped_storage().nbytes() == shape[0] * tensor.nbytes
