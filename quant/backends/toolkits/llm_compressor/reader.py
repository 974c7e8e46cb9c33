"""What a recipe, or a saved config, quantizes."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from analyzer import QuantplanError
from analyzer.errors import suggest

from ....planning.document import Document
from ...replay import CheckedModel, Foreign, Location, Replay, Scheme, inside
from .mappings import SMOOTHERS, replay_mappings
from .names import SYNTAX, parts_as_loaded

_STAGE = re.compile(r".*_stage(_\d+)?")
_PRESETS = (
    *(f"W{weights}A{inputs}" for weights in range(2, 9) for inputs in (4, 8, 16) if inputs > 4 or weights <= 4),
    *("UNQUANTIZED", "W4A16_ASYM", "INT8", "W4AFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16"),
    *("MXFP4", "MXFP4A16", "MXFP4XFP8", "MXFP6A8", "MXFP6A16", "MXFP8", "MXFP8A16"),
)
_Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


class _Numbers(Foreign):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None

    @property
    def size(self) -> int | None:
        return self.group_size if self.group_size and self.group_size > 0 else None

    def __str__(self) -> str:
        per = f"group {self.size}" if self.size else self.strategy or ("channel" if self.group_size else "tensor")
        return f"{self.type}{self.num_bits}{' asym' * (not self.symmetric)} / {per}".lower()


class _Group(Foreign):
    targets: _Names
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None


class _Modifier(Foreign):
    targets: _Names = ["Linear"]
    ignore: _Names = []
    scheme: str | dict[str, _Names] | None = None
    config_groups: dict[str, _Group | _Names] | None = None  # a saved config may name a preset here
    kv_cache_scheme: _Numbers | None = None


def recognises(data: dict[str, Any]) -> bool:
    is_saved = data.get("quant_method") == "compressed-tensors" or "config_groups" in data
    return is_saved or any(map(_STAGE.fullmatch, data))


def replay(document: Document, subject: CheckedModel) -> Replay:
    parts = parts_as_loaded(subject)
    reachable = {name for name, part in parts.items() if {"Linear", "Embedding"} & {*part.classes}}
    found = Replay(document, parts, reachable, how_to_skip="Add it to ignore")
    modifiers: list[tuple[str, ...]] = [
        (stage, group, name)
        for stage in filter(_STAGE.fullmatch, document.data)
        for group in inside(document, stage).data
        if group.endswith("_modifiers")
        for name in inside(document, stage, group).data
    ]
    if not modifiers and document.data.keys().isdisjoint(("config_groups", "quant_method")):
        raise QuantplanError(f"{document.name} has no modifiers. Put them under `NAME_stage: {{NAME_modifiers: ...}}`.")
    for at in modifiers or [()]:
        modifier = inside(document, *at).validate(_Modifier)
        if modifier.scheme and modifier.config_groups:
            found.report("refused", at, "It has both `scheme` and `config_groups`.", "Keep one.")
        if modifier.scheme or modifier.config_groups:
            _replay_modifier(found, modifier, at)
        elif modifier.kv_cache_scheme or (at and at[-1].endswith("QuantizationModifier")):
            found.match_all(modifier.ignore, (*at, "ignore"), SYNTAX)
        if modifier.kv_cache_scheme and not (modifier.scheme or modifier.config_groups):
            found.spared |= parts.keys()  # it is about the cache alone
    for at in modifiers:
        if at[-1] in SMOOTHERS:
            replay_mappings(found, subject, at)
    return found


def _replay_modifier(found: Replay, modifier: _Modifier, at: Location) -> None:
    def preset(name: str) -> Scheme | None:
        if name.upper() not in _PRESETS:
            cure = suggest(name, _PRESETS).strip()
            found.report("refused", at, f"compressed-tensors 0.20 has no scheme {name}.", cure)
        return _preset(name)

    groups: list[tuple[Scheme | None, list[str], Location]] = []
    if isinstance(modifier.scheme, str):
        groups.append((preset(modifier.scheme), modifier.targets, (*at, "targets")))
    else:
        groups += [(preset(name), names, (*at, "scheme", name)) for name, names in (modifier.scheme or {}).items()]
    for key, group in (modifier.config_groups or {}).items():
        if isinstance(group, list):
            groups.append((preset(key), group, (*at, "config_groups", key)))
        else:
            weights, inputs = group.weights, group.input_activations
            scheme = Scheme(f"{weights or 'float'}, input {inputs or 'float'}", weights.size if weights else None)
            groups.append(
                (scheme if weights or inputs else None, group.targets, (*at, "config_groups", key, "targets"))
            )

    targets = {
        text: (scheme, found.match(text, (*place, index), SYNTAX, scheme))
        for scheme, texts, place in groups
        for index, text in enumerate(texts)
    }
    # An exact name wins, then the alphabetically first pattern, and then a class.
    chosen: dict[str, Scheme | None] = {}
    for text in sorted(targets, key=lambda text: (text not in found.parts, not text.startswith("re:"), text)):
        winner, takes = targets[text]
        for name in takes:
            chosen.setdefault(name, winner)
    ignored = found.match_all(modifier.ignore, (*at, "ignore"), SYNTAX)
    found.schemes |= {n: scheme for n, scheme in chosen.items() if scheme and n in found.reachable and n not in ignored}


def _preset(name: str) -> Scheme | None:
    name = name.upper()
    sizes = {r"W8A8": None, r"W\dA": 128, "NVFP": 16, "MXFP": 32}
    size = next((size for start, size in sizes.items() if re.match(start, name)), None)
    return None if name == "UNQUANTIZED" else Scheme(name, size)
