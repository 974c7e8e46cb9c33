"""The layers that vLLM runs as one product, found by data flow."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

_NEVER_FUSED = {"router", "expert_gate", "selector", "last", "shortcut", "unused"}


def fused_linears(
    shared_inputs: Iterable[Sequence[str]], kinds: Mapping[str, str], roles: Mapping[str, Sequence[str]]
) -> list[list[str]]:
    """The linears of one module that read one tensor, such as q, k and v."""
    groups = defaultdict(list)
    for index, names in enumerate(shared_inputs):
        for name in names:
            if kinds.get(name) == "linear" and _NEVER_FUSED.isdisjoint(roles[name]):
                groups[index, name.rpartition(".")[0]].append(name)
    return [names for names in groups.values() if len(names) > 1]


def expert_blocks(roles: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """All projections of the experts that one router chooses from. `roles` must be in the order of first use."""
    blocks = defaultdict(list)
    router = None
    for name, own in roles.items():
        if "router" in own:
            router = name
        elif "expert" in own:
            blocks[router or name.rpartition(".")[0]].append(name)
    return list(blocks.values())
