"""SmoothQuant and AWQ mappings, written and read."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from pydantic import field_validator

from analyzer.errors import listed

from ....plans.document import Inline, Lines
from ....plans.edits import Smoothing
from ....plans.name_patterns import named
from ....plans.plan import Plan
from ...patterns import matching
from ...replay import CheckedModel, Foreign, Location, Replay, SmoothingMapping, inside
from .names import SYNTAX, expert_projections, spelled

SMOOTHERS = ("SmoothQuantModifier", "LogarithmicEqualizationModifier", "AWQModifier")

# The `1 + weight` norms that it knows. It would divide the weight of any other as it stands.
_OFFSET_NORMS = {
    "GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm", "MuseGlimmerTextCenteredRMSNorm", "Qwen3NextRMSNorm",
    "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm",
}  # fmt: skip
# What SmoothQuant's table says of dense models with these names, where a recipe has no mappings.
_USUAL = ("re:.*post_attention_layernorm", ["re:.*gate_proj", "re:.*up_proj"])


def smoothing_modifier(plan: Plan, notes: list[str]) -> dict[str, Any]:
    """SmoothQuant where inputs are quantized, and AWQ where only weights are."""
    layers = plan.quantized_layers
    useful = [pair for pair in plan.smoothing if not layers.keys().isdisjoint(pair.consumers)]
    if unfit := [pair.producer for pair in useful if not _fits(pair, plan)]:
        notes.append(f"These are not smoothed, since llm-compressor cannot rescale them: {named(unfit)}.")
    pairs = [(p.producer, [spelled(n, plan.layers[n]) for n in p.consumers]) for p in useful if _fits(p, plan)]
    if not pairs:
        return {}
    if not any(layer.input for layer in layers.values()):
        return {"AWQModifier": {"mappings": [Inline(smooth_layer=p, balance_layers=names) for p, names in pairs]}}
    alpha = next((record.alpha for record in plan.transforms if record.alpha is not None), 0.5)
    return {"SmoothQuantModifier": {"smoothing_strength": alpha, "mappings": Lines([names, p] for p, names in pairs)}}


def _fits(pair: Smoothing, plan: Plan) -> bool:
    """It divides the producer's `weight` by rows, and multiplies each consumer's `weight` by columns."""
    if not pair.aligned or (pair.offset and pair.module not in _OFFSET_NORMS):
        return False
    if not plan.layers.keys() >= set(pair.consumers):
        return False
    involved = {name: plan.layers[name] for name in (pair.producer, *pair.consumers) if name in plan.layers}
    return all(
        layer.torch_class == "Linear"
        or ("router" in layer.roles and layer.torch_class != "Parameter")
        or (name != pair.producer and expert_projections(name, layer.kind))
        for name, layer in involved.items()
    )


class _Mapping(Foreign):
    smooth_layer: str
    balance_layers: list[str]


class _Smoother(Foreign):
    mappings: list[_Mapping] | None = None
    ignore: list[str] | None = None

    @field_validator("mappings", mode="before")
    @classmethod
    def _name_the_pairs(cls, items: Any) -> Any:
        """SmoothQuant writes `[[consumers], producer]`."""
        return [_as_mapping(item) for item in items] if isinstance(items, list) else items


def _as_mapping(item: Any) -> Any:
    if not (isinstance(item, list | tuple) and len(item) == 2):
        return item
    consumers = [item[0]] if isinstance(item[0], str) else item[0]
    if not (isinstance(consumers, list | tuple) and all(isinstance(name, str) for name in consumers)):
        raise ValueError("write each mapping as [[consumers], producer]")
    return {"balance_layers": consumers, "smooth_layer": item[1]}


def replay_mappings(found: Replay, subject: CheckedModel, at: tuple[str, ...]) -> None:
    """Call it once the schemes are known, since AWQ passes over a mapping in which nothing is quantized."""
    smoother = inside(found.document, *at).validate(_Smoother)
    is_awq = at[-1] == "AWQModifier"
    ignored = {
        name
        for index, text in enumerate([] if is_awq else smoother.ignore or [])
        for name in found.match(text, (*at, "ignore", index), SYNTAX, judged=False)
    }
    resolved: list[SmoothingMapping] = []
    for index, mapping in enumerate(smoother.mappings or []):
        place: Location = (*at, "mappings", index)
        texts = [mapping.smooth_layer, *mapping.balance_layers]
        takes = [found.match(text, place, SYNTAX, judged=False) for text in texts]
        if all(takes):
            resolved += _resolve(found, place, takes)
    if smoother.mappings is None and not is_awq and not subject.facts.with_role("router"):
        takes = [matching(text[3:], found.parts) for text in (_USUAL[0], *_USUAL[1])]
        sets = [each for each in _sets(takes, found) if all(each) and len(each[0]) == 1]
        resolved += [SmoothingMapping(at, each[0][0], [*each[1], *each[2]], implied=True) for each in sets]

    for each in resolved:
        names = {each.producer, *each.consumers}
        if names <= ignored or (is_awq and names.isdisjoint(found.schemes)):
            continue
        if each.producer not in subject.parts and each.consumers == [each.producer.replace(".up_proj", ".down_proj")]:
            continue  # inside one of its own experts, which multiplies the gate by up_proj
        found.mappings.append(each)
        cls = (*found.parts[each.producer].classes, "")[0]
        if (pair := subject.smoothing.get(each.producer)) and pair.offset and cls not in _OFFSET_NORMS:
            message = f"{cls} multiplies by {pair.offset:g} + weight, but llm-compressor would divide the weight alone."
            found.report("smoothing", each.at, message, "Remove the mapping.")


def _resolve(found: Replay, at: Location, takes: list[list[str]]) -> Iterator[SmoothingMapping]:
    for producers, *consumers in _sets(takes, found):
        if len(producers) != 1 or not all(consumers):
            held = listed([*producers, *(name for names in consumers for name in names)], 4)
            message = f"The mapping does not come to one producer and its consumers in each block. It groups {held}."
            found.report("refused", at, message, "Write one mapping for each kind of block, with the blocks' numbers.")
            return
        yield SmoothingMapping(at, producers[0], [name for names in consumers for name in names])


def _sets(takes: list[list[str]], found: Replay) -> Iterator[list[list[str]]]:
    """Its grouping: in module order, a set ends once every entry has matched and the common parent would widen."""
    current: list[list[str]] = [[] for _ in takes]
    parent: list[str] | None = None
    for _, slot, name in sorted((found.order[name], slot, name) for slot, names in enumerate(takes) for name in names):
        path = name.split(".")
        steps = zip(path if parent is None else parent, path, strict=False)
        common = [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], steps)]
        if all(current) and common != parent:
            yield current
            current, common = [[] for _ in takes], path
        current[slot].append(name)
        parent = common
    yield current
