"""Names many layers in few words."""

from collections.abc import Iterable

from analyzer.passes.blind_spots import listed

from ..planning.name_patterns import fold


def named(names: Iterable[str], most: int = 6) -> str:
    return listed(fold(dict.fromkeys(names)), most)
