"""What a recipe, or a saved config, quantizes."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from analyzer import QuantplanError
from analyzer.errors import suggest

from ....plans.document import Document
from ....plans.name_patterns import named
from ....targets.vllm.schemes import NO_LAYER, GroupScheme, Numbers
from ...replay import CheckedModel, Foreign, Location, Replay, Scheme, inside
from .mappings import SMOOTHERS, replay_mappings
from .names import SYNTAX, parts_as_loaded, saved_aliases, unloaded_modules
from .presets import PRESETS

_STAGE = re.compile(r".*_stage(_\d+)?")
_Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


class _Group(Foreign):
    targets: _Names
    weights: Numbers | None = None
    input_activations: Numbers | None = None


class _Modifier(Foreign):
    targets: _Names = ["Linear"]
    ignore: _Names = []
    scheme: str | dict[str, _Names] | None = None
    config_groups: dict[str, _Group | _Names] | None = None  # a saved config may name a preset here
    kv_cache_scheme: Numbers | None = None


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
    aliases = saved_aliases(subject, parts)
    if not modifiers:  # a saved config is read by vLLM under the checkpoint's names, and by transformers under its own
        found.aliases, found.elsewhere = aliases, unloaded_modules(subject, Path(document.name))
    for at in modifiers or [()]:
        modifier = inside(document, *at).validate(_Modifier)
        if modifier.scheme and modifier.config_groups:
            found.report("refused", at, "It has both `scheme` and `config_groups`.", "Keep one.")
        if modifier.scheme or modifier.config_groups:
            _replay_modifier(found, modifier, at, aliases)
        elif modifier.kv_cache_scheme or (at and at[-1].endswith("QuantizationModifier")):
            found.match_all(modifier.ignore, (*at, "ignore"), SYNTAX)
        if modifier.kv_cache_scheme and not (modifier.scheme or modifier.config_groups):
            found.spared |= parts.keys()  # it is about the cache alone
    for at in modifiers:
        if at[-1] in SMOOTHERS:
            replay_mappings(found, subject, at)
    return found


def _replay_modifier(found: Replay, modifier: _Modifier, at: Location, aliases: dict[str, list[str]]) -> None:
    targets = {
        text: (scheme, found.match(text, (*place, index), SYNTAX, scheme))
        for scheme, texts, place in _groups(found, modifier, at)
        for index, text in enumerate(texts)
    }
    # An exact name wins, then the alphabetically first pattern, and then a class.
    chosen: dict[str, Scheme | None] = {}
    exact = found.parts.keys() | found.aliases.keys()
    for text in sorted(targets, key=lambda text: (text not in exact, not text.startswith("re:"), text)):
        winner, takes = targets[text]
        for name in takes:
            chosen.setdefault(name, winner)
    ignored = found.match_all(modifier.ignore, (*at, "ignore"), SYNTAX)
    schemes = {n: scheme for n, scheme in chosen.items() if scheme and n in found.reachable and n not in ignored}
    found.schemes |= schemes
    _judge_saved_names(found, list(targets), {n: names for n, names in aliases.items() if names[0] in schemes}, at)


def _judge_saved_names(found: Replay, targets: list[str], aliases: dict[str, list[str]], at: Location) -> None:
    """vLLM matches the targets against the names under which the quantized parts are saved."""
    as_saved = replace(found, parts={alias: found.parts[names[0]] for alias, names in aliases.items()}, aliases={})
    takes = {text: as_saved.resolve(text, SYNTAX)[0] for text in targets}
    found.entries = [entry for entry in found.entries if entry.takes or not (entry.effect and takes.get(entry.text))]
    covered = {alias for names in takes.values() for alias in names}
    missed = [
        alias
        for alias, (name, *_) in aliases.items()
        if alias not in covered and found.parts[name].layer not in (name, None) and _ending(alias) != _ending(name)
    ]
    if missed:
        message = f"No target matches {named(missed)}, as the checkpoint names them. vLLM would take them for float."
        found.report("unserved", at, message, "Add targets for these names too.")


def _ending(expert: str) -> list[str]:
    """From the block's own module on. vLLM maps what comes before by itself."""
    return expert.split(".")[-4:]


def _groups(found: Replay, modifier: _Modifier, at: Location) -> list[tuple[Scheme | None, list[str], Location]]:
    """Each scheme, with its targets and where they stand."""

    def preset(name: str) -> Scheme | None:
        if name.upper() not in PRESETS:
            cure = suggest(name, PRESETS).strip()
            found.report("refused", at, f"compressed-tensors 0.20 has no scheme {name}.", cure)
            return Scheme(name)
        return _scheme(PRESETS[name.upper()], name.upper())

    groups: list[tuple[Scheme | None, list[str], Location]] = []
    if isinstance(modifier.scheme, str):
        groups.append((preset(modifier.scheme), modifier.targets, (*at, "targets")))
    else:
        groups += [(preset(name), names, (*at, "scheme", name)) for name, names in (modifier.scheme or {}).items()]
    for key, group in (modifier.config_groups or {}).items():
        if isinstance(group, list):
            groups.append((preset(key), group, (*at, "config_groups", key)))
        elif group.targets != [NO_LAYER]:
            settings = GroupScheme(group.weights, group.input_activations)
            groups.append((_scheme(settings, str(settings)), group.targets, (*at, "config_groups", key, "targets")))
    return groups


def _scheme(group: GroupScheme, label: str) -> Scheme | None:
    return Scheme(label, group.weights.size if group.weights else None, group=group) if any(group) else None
