"""Finds the whole list behind a warning that ends in "and 172 more"."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from analyzer.errors import listed

from ..plans.name_patterns import fold
from ..plans.plan import Plan


def known_lists(plan: Plan) -> list[list[str]]:
    """The sets of layers that a plan's warnings can be about: those that never ran, or have a reason in common."""
    by_reason = defaultdict(list)
    for name, layer in plan.layers.items():
        for reason in layer.why.split("; "):
            by_reason[reason].append(name)
    return [plan.model.never_ran, *by_reason.values()]


def whole_list(warning: str, lists: Iterable[Sequence[str]]) -> list[str]:
    """As name patterns. A plan stores only the text, so this is the list that gives exactly that text, if any."""
    if cut := re.search(r" and ([0-9]{1,9}) more", warning):
        for names in lists:
            shown = len(names) - int(cut[1])
            if shown > 0 and listed(names, shown) in warning:
                return list(fold(dict.fromkeys(names)))
    return []
