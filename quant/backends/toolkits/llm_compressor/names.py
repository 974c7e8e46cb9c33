"""How llm-compressor names things. It first splits each stack of experts into one Linear per expert and projection."""

import re
from collections import defaultdict
from pathlib import Path

from ....plans.plan import LayerPlan
from ...patterns import Matcher, Syntax, from_start
from ...replay import CheckedModel, Part

_PROJECTIONS = {"gate_up_proj": ("up_proj", "gate_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


SYNTAX = Syntax(lambda text: from_start(text[3:]) if text.startswith("re:") else Matcher(by_class=True), "re:")


def expert_projections(name: str, kind: str) -> tuple[str, ...]:
    """The Linears that each expert of this layer becomes. Empty if it is no stack that llm-compressor can split."""
    return _PROJECTIONS.get(name.rpartition(".")[2], ()) if kind == "experts" else ()


def spelled(name: str, layer: LayerPlan) -> str:
    """The entry that takes this layer and no other."""
    if projections := expert_projections(name, layer.kind):
        return rf"re:{re.escape(name.rpartition('.')[0])}\.\d+\.({'|'.join(projections)})$"
    return name


def spelled_as_saved(name: str, layer: LayerPlan) -> list[str]:
    """The entries that take this layer under its names in a checkpoint, where those differ.

    Its experts are looked up by the original checkpoint's names, though it may save them under its own.
    """
    if layer.kind != "experts":
        return layer.saved_as
    cut = [saved.partition(".*.") for saved in layer.saved_as if ".*." in saved]
    projections = dict.fromkeys([*expert_projections(name, layer.kind), *(re.escape(last) for _, _, last in cut)])
    return [rf"re:{re.escape(cut[0][0])}\.\d+\.({'|'.join(projections)})$"] if cut else []


def saved_aliases(subject: CheckedModel, parts: dict[str, Part]) -> dict[str, list[str]]:
    """The names that parts have in a checkpoint, where those differ."""
    aliases = defaultdict(list)
    for name, part in parts.items():
        if saved := subject.saved.get(f"{name}.weight"):
            for alias in saved.names:
                aliases[alias].append(name)
        if part.layer and part.layer != name and (stack := subject.saved.get(part.layer)):
            *_, expert, projection = name.split(".")
            in_row_order = sorted(expert_projections(part.layer, "experts"))
            if not stack.is_reshaped and len(stack.names) == len(in_row_order):
                alias = stack.names[in_row_order.index(projection)]
                if "*" in alias and (alias := alias.replace("*", expert)) != name:
                    aliases[alias].append(name)
    return dict(aliases)


def parts_as_loaded(subject: CheckedModel) -> dict[str, Part]:
    pieces: dict[str, dict[str, Part]] = {}
    split = set()
    for name, layer in subject.facts.layers.items():
        if projections := expert_projections(name, layer.kind):
            split.add(name)
            count = (next(iter(layer.weights.values())).shape or (1,))[0]
            piece = Part(("Linear", "Module"), name, subject.parts[name].bytes // (count * len(projections)))
            names = (f"{layer.module}.{expert}.{each}" for expert in range(count) for each in projections)
            pieces.setdefault(layer.module, {}).update(dict.fromkeys(names, piece))
    parts = {}
    for name, part in subject.parts.items():
        if name not in split:
            parts[name] = part
            parts.update(sorted(pieces.get(name, {}).items(), key=lambda piece: int(piece[0].split(".")[-2])))
    return parts


def unloaded_modules(subject: CheckedModel, config: Path) -> list[str]:
    """Those in the checkpoint beside a config that the model has no place for, such as a draft block's."""
    from ....sources.models.saved_layout import is_from_transformers
    from ....sources.models.saved_names import conversions
    from ....sources.models.shards import Shards

    if not (config.is_file() and is_from_transformers(subject.model)):
        return []
    weights = {f"{name.rpartition('.')[0]}.weight" for name in Shards(config.parent.glob("*.safetensors")).outline}
    loaded = {name for conversion in conversions(subject.model, weights) for name in conversion.patterns}
    return [name.removesuffix(".weight") for name in weights - loaded]
