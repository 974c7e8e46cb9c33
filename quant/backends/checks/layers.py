"""What becomes of each layer."""

from collections import defaultdict
from collections.abc import Iterator
from math import gcd

from analyzer import Facts, search
from analyzer.passes.blind_spots import idle_weights

from ...plans.name_patterns import named
from ...plans.summary import in_bytes
from ...targets.vllm.fusion import fused_linears
from ..replay import Finding, Replay, Scheme

LARGE_SHARE = 0.2  # of the bytes that are usually quantized

_FRAGILE = {"first", "last", "decoding", "shortcut", "depthwise", "rpn", "router", "expert_gate", "embedding", "unused"}


def is_fragile(layer: str | None, facts: Facts) -> bool:
    """Whether it is usual to leave this layer in float."""
    return not _FRAGILE.isdisjoint(facts.roles.get(layer or "", ()))


def schemes_by_layer(found: Replay) -> dict[str, set[Scheme | None]]:
    """Fused experts may be many parts. None stands for float."""
    schemes = defaultdict(set)
    for name, part in found.parts.items():
        if part.layer is not None:
            schemes[part.layer].add(found.schemes.get(name))
    return schemes


def fragile_layers(found: Replay, facts: Facts) -> Iterator[Finding]:
    schemes = schemes_by_layer(found)
    members = defaultdict(list)
    for name, roles in facts.roles.items():
        if not any(schemes[name]):
            continue
        ties = facts.ties.get(name, [])
        if "router" in roles:
            members["router", "A small error in a router sends tokens to other experts."].append(name)
        elif ties and any("embedding" in facts.roles[n] or schemes[n] != schemes[name] for n in (name, *ties)):
            why = f"The weight is tied to {named(ties)}: either both change, or it is stored twice."
            members["tied", why].append(name)
        elif "last" in roles and _is_head(name, facts):
            members["head", "No later layer can absorb an error in the model's head."].append(name)
    for (kind, why), names in members.items():
        message = f"{named(names)} would be quantized. {why}"
        yield Finding(kind, found.document.name, message, f"{found.how_to_skip}.", tuple(names))


def _is_head(name: str, facts: Facts) -> bool:
    """A backbone's last layer is no head: its result joins a residual stream."""
    later = search([call.node for call in facts.layers[name].calls])
    joins = any(node.op == "add" and len(facts.flow.activations(node)) > 1 for node in later)
    return not joins and "expert" not in facts.roles[name]


def silent_floats(found: Replay, facts: Facts) -> Iterator[Finding]:
    """A layer that the file skips is not silent, unless a pattern has left nothing at all to quantize."""
    said = set(found.spared)
    for entry in found.entries:
        if entry.effect is None and (found.schemes or entry.text.rstrip("$").replace("\\", "") in found.parts):
            said.update(entry.takes)
    usual = {name: part for name, part in found.parts.items() if part.layer and not is_fragile(part.layer, facts)}
    left = {
        name: part
        for name, part in usual.items()
        if name not in found.schemes and name not in said and facts.layers[str(part.layer)].module not in said
    }
    size, total = (sum(part.bytes for part in parts.values()) for parts in (left, usual))
    if not size or size < LARGE_SHARE * total:
        return
    causes = defaultdict(list)
    for name, part in left.items():
        is_stack = facts.layers[str(part.layer)].kind == "experts"
        what = "fused experts" if is_stack else (*part.classes, "bare weights")[0]
        cause = "the file does not select" if name in found.reachable else f"the toolkit passes over {what}:"
        causes[cause].append(name)
    message = f"{size / total:.0%} of the weights worth quantizing ({in_bytes(size)}) would silently stay in float: "
    message += "; ".join(f"{cause} {named(names)}" for cause, names in causes.items())
    cure = "Select them" if found.reachable.issuperset(left) else "Use a toolkit that reaches them"
    yield Finding("float", found.document.name, f"{message}.", f"{cure}, or skip them by name.", tuple(left))


def split_groups(found: Replay, facts: Facts) -> Iterator[Finding]:
    """Servers fuse the linears of one module that read one tensor, such as q, k and v."""
    schemes = schemes_by_layer(found)
    kinds = {name: layer.kind for name, layer in facts.layers.items()}
    stacks = [[name] for name, kind in kinds.items() if kind == "experts"]

    alike: dict[str, list[str]] = defaultdict(list)
    for names in (*fused_linears(facts.shared_inputs, kinds, facts.roles), *stacks):
        if len(set().union(*(schemes[name] for name in names))) > 1:
            alike[", ".join(f"{name.rpartition('.')[2]} is {_labels(schemes[name])}" for name in names)] += names
    for how, names in alike.items():
        message = f"Layers that servers fuse into one product are split across schemes: {how}. They are {named(names)}."
        yield Finding("split", found.document.name, message, "Give the group one scheme, or skip it all.", tuple(names))


def _labels(schemes: set[Scheme | None]) -> str:
    return " and ".join(sorted(f"({scheme.label})" if scheme else "float" for scheme in schemes))


def odd_widths(found: Replay, facts: Facts) -> Iterator[Finding]:
    odd = defaultdict(list)
    for name, schemes in schemes_by_layer(found).items():
        for size in sorted({scheme.group_size for scheme in schemes if scheme and scheme.group_size}):
            for width in dict.fromkeys(facts.layers[name].widths):
                if width % size:
                    odd[size, width].append(name)
    for name, width in _idle_widths(facts).items():
        if (scheme := found.schemes.get(name)) and scheme.group_size and width % scheme.group_size:
            odd[scheme.group_size, width].append(name)
    for (size, width), names in odd.items():
        fits = gcd(size, width)
        fix = f"Use {f'group size {fits} or ' * (fits >= 8)}one scale per channel there, or skip them."
        message = f"Group size {size} does not divide the input width {width} of {named(names)}."
        yield Finding("group-size", found.document.name, message, fix, tuple(names))


def _idle_widths(facts: Facts) -> dict[str, int]:
    """By name, the weights that the example never reached. Toolkits make groups along a weight's last axis."""
    shapes = {slots[0]: value.shape or (0,) for value, slots in facts.graph.parameters.items()}
    return {slot.layer: shapes[slot][-1] for slot in idle_weights(facts.graph, facts.layers)}


def unjudged_layers(found: Replay, facts: Facts) -> Iterator[str]:
    if idle := _idle_widths(facts):
        count = sum(name in found.schemes for name in idle)
        yield (
            f"These layers never ran on the example, so only their names and widths were judged: {named(idle, 12)}. "
            f"The file quantizes {count or 'none'} of them. To judge them fully, give an example that reaches them."
        )


def unsigned_inputs(found: Replay, facts: Facts) -> Iterator[Finding]:
    if names := [name for name in found.unsigned if name in facts.layers and not facts.input_range(name).single_sided]:
        message = (
            f"The input of {named(names)} is not proved non-negative. An unsigned quantizer would cut it off at 0."
        )
        yield Finding(
            "unsigned", found.document.place(found.unsigned[names[0]]), message, "Make it signed.", tuple(names)
        )
