"""Refuses a model of which the base lacks a part that its result depends on. The file would run, and be wrong."""

from torch import nn

from analyzer import Facts, QuantplanError
from analyzer.errors import listed

from ...sources.models.source import Source, generates
from .base_file import BaseFile

_CURE = "llama.cpp would give other results than the model does. Choose another --format, such as onnx."
_WITHOUT_WEIGHTS = ("Transformer", "Pooling", "Normalize")
_NOT_NEEDED = {"unused", "selector"}


def further_steps(source: Source) -> list[str]:
    """The folders of the modules that sentence-transformers runs on the pooled embedding, such as a Dense one."""
    steps = next(filter(None, (repository.modules() for repository in source.repositories)), [])
    return [str(step.get("path")) for step in steps if not str(step.get("type")).endswith(_WITHOUT_WEIGHTS)]


def check_steps(base: BaseFile, source: Source) -> None:
    steps = further_steps(source)
    if len(steps) > sum(tensor.is_further_step and tensor.name.endswith(".weight") for tensor in base.tensors):
        raise QuantplanError(f"llama.cpp's converter has left out {listed(steps)} of {source.name}. {_CURE}")


def check_head(base: BaseFile, found: set[str], model: nn.Module) -> None:
    """Without a head of its own, llama.cpp uses the embedding, from which a fine-tune may have untied it."""
    head = generates(model) and model.get_output_embeddings()  # type: ignore[operator]
    if not head or any(tensor.name == "output.weight" for tensor in base.tensors):
        return
    if lacking := [name for name, each in model.named_parameters() if each is head.weight and name not in found]:
        raise QuantplanError(f"llama.cpp's converter has left out {lacking[0]}, which is not tied. {_CURE}")


def check_layers(found: set[str], facts: Facts) -> None:
    """`found` has the parameters that the base holds. A head may be left out, but not a layer that leads to one."""
    lacking: list[str] = []
    for name, layer in facts.layers.items():
        if found.isdisjoint(each.name for each in layer.weights.values()):
            if layer.kind == "linear" and _NOT_NEEDED.isdisjoint(facts.roles[name]):
                lacking.append(name)
        elif lacking and not facts.ties.get(name):
            raise QuantplanError(f"llama.cpp's converter has left out {listed(lacking)}, which {name} needs. {_CURE}")
