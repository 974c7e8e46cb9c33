"""Finds the whole list behind a warning that ends in "and 172 more"."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ..plans.name_patterns import fold
from ..plans.plan import Plan
from ..plans.specs import InputSpec
from ..targets import TARGETS
from .labels import Decision, settings

_CUT = re.compile(r" and ([0-9]{1,9}) more")


def whole_lists(warnings: Sequence[str], plan: Plan, broken: list[str]) -> dict[str, list[str]]:
    """Warning -> name patterns. A plan stores only the text, so this is the list that gives that text, if any."""
    found: dict[str, list[str]] = {warning: [] for warning in warnings}
    if cut := [warning for warning in warnings if _CUT.search(warning)]:
        for names in (broken, plan.model.never_ran, *_with_a_common_trait(plan)):
            patterns = list(fold(dict.fromkeys(names)))
            for warning in cut:
                if not found[warning] and (_is_cut_from(warning, names) or _is_cut_from(warning, patterns)):
                    found[warning] = patterns
    return found


def _with_a_common_trait(plan: Plan) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for name, entry in (plan.layers | plan.matmuls).items():
        for trait in dict.fromkeys(_traits(plan, name, entry)):
            groups[trait].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _traits(plan: Plan, name: str, entry: Decision) -> Iterator[Hashable]:
    """What a warning can be about: a reason, how an input is scaled, or the target's doubt of this layer alone."""
    for reason in entry.why.split("; "):
        yield from (reason, (reason, entry.quantized))
    yield from ((spec.mode, spec.granularity) for spec in settings(entry).values() if isinstance(spec, InputSpec))
    if name in plan.layers:
        alone = plan.model_copy(update={"layers": {name: entry}, "shared_inputs": []})
        yield from (warning.removesuffix(f"{name}.") for warning in TARGETS[plan.target].warnings(alone))


def _is_cut_from(warning: str, items: Sequence[str]) -> bool:
    """In any order, as a target may list layers by its own groups."""
    head, left_out, _ = _CUT.split(warning, maxsplit=1)
    places = {item: f"{head},".find(f" {item},") for item in items}
    shown = sorted((item for item in items if places[item] >= 0), key=places.__getitem__)
    if not shown or len(items) - len(shown) != int(left_out):
        return False
    return bool(re.search(f"[^,] {re.escape(', '.join(shown))}$", head))
