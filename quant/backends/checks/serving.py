"""What vLLM would make of a compressed-tensors config, or of the one that a recipe leads to."""

from collections import defaultdict
from collections.abc import Iterator

from analyzer import Facts

from ...plans.name_patterns import named
from ...targets.vllm.fusion import expert_blocks
from ...targets.vllm.kernels import Objection, objection
from ..replay import Finding, Replay
from .layers import schemes_by_layer

_FIX = "Choose a scheme that it serves, as the built-in vllm recipes do. If vLLM is not the aim, allow `unserved`."


def refused_schemes(found: Replay, facts: Facts) -> Iterator[Finding]:
    for cause, names in _objections(found, facts).items():
        if cause.is_refusal:
            yield Finding("unserved", found.document.name, f"{cause.message}: {named(names)}.", _FIX, tuple(names))


def unusual_kernels(found: Replay, facts: Facts) -> Iterator[str]:
    for cause, names in _objections(found, facts).items():
        if not cause.is_refusal:
            yield f"{cause.message}, so these layers may be slow or may not load: {named(names)}."


def mixed_experts(found: Replay, facts: Facts) -> Iterator[Finding]:
    schemes = schemes_by_layer(found)
    mixed = []
    for block in expert_blocks(facts.roles):
        given = {scheme.group if scheme else None for name in block for scheme in schemes[name]}
        if len(given) > 1:
            mixed += block
    if mixed:
        message = f"vLLM refuses a block of experts whose projections differ in their schemes: {named(mixed)}."
        fix = "Give all projections of a block's experts one scheme, or skip them all."
        yield Finding("unserved", found.document.name, message, fix, tuple(mixed))


def _objections(found: Replay, facts: Facts) -> dict[Objection, list[str]]:
    objections = defaultdict(list)
    for name, schemes in schemes_by_layer(found).items():
        kind = "experts" if "expert" in facts.roles[name] else facts.layers[name].kind
        for scheme in schemes:
            if scheme and scheme.group and (cause := objection(*scheme.group, kind)):
                objections[cause].append(name)
    return objections
