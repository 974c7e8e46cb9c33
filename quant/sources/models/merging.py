"""Gives a model new values for some of its tensors, each made only when it is read."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...execution.weight_store import fill, reader_of, set_tensor
from .source import Source

Change = Callable[[Tensor], Tensor]  # from the base's value


def merge(source: Source, changes: Mapping[str, Change], shapes: Mapping[str, torch.Size], lazy: bool) -> None:
    """The source's model must be ours to change. `shapes` has those of the parameters that get another."""
    model, read_base = source.model, reader_of(source.model, source.read)
    has_weights = source.weights != "none"

    def read(name: str) -> Tensor:
        return (changes[name](read_base(name)) if name in changes else read_base(name)).cpu()

    def are_equal(one: str, other: str) -> bool:
        return has_weights and read(one).equal(read(other))

    sharing: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        sharing[parameter].append(name)
    for parameter, names in sharing.items():
        # In training, what changes one of two tied layers leaves the other as it was.
        stays_tied = changes.keys().isdisjoint(names) or all(are_equal(name, names[0]) for name in names[1:])
        for group in [names] if stays_tied else [[name] for name in names]:
            outline = torch.empty(shapes.get(group[0], parameter.shape), dtype=parameter.dtype, device="meta")
            hollow = nn.Parameter(outline, requires_grad=False)
            for name in group:
                set_tensor(model, name, hollow)
    _declare_ties(model)
    source.weight_files, source.packed = (), {name: each for name, each in source.packed.items() if name not in changes}
    if not has_weights:
        return
    for name, _ in list(model.named_buffers(remove_duplicate=False)):
        set_tensor(model, name, read(name))
    source.read = read
    if not lazy:
        fill(model, read)
        source.read = None


def _declare_ties(model: Any) -> None:
    """Or a loader would tie again what is apart now."""
    ties, own = getattr(model, "all_tied_weights_keys", {}), dict(model.named_parameters(remove_duplicate=False))
    if broken := [copy for copy, original in ties.items() if own.get(copy) is not own.get(original)]:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        model.all_tied_weights_keys = {copy: each for copy, each in ties.items() if copy not in broken}
