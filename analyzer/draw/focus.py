"""Keeps one part of a picture, and shows where its data comes from and goes."""

from collections import defaultdict
from dataclasses import replace

from ..errors import QuantplanError, suggest
from .boxes import OUTSIDE, PORT, Box, Picture, module_path


def inside(picture: Picture, module: str) -> Picture:
    path = module_path(module)
    kept = {box for box in picture.boxes if box.path[: len(path)] == path}
    if not kept:
        known = {"".join(box.path[:end])[1:] for box in picture.boxes for end in range(1, len(box.path))}
        raise QuantplanError(f"This view has nothing in a module {module!r}.{suggest(module, sorted(known))}")
    return _keep(picture, kept)


def around(picture: Picture, layer: str, radius: int) -> Picture:
    named = {name: box for box in picture.boxes for name in box.names}
    if layer not in named:
        raise QuantplanError(f"This view has no layer {layer!r}.{suggest(layer, named)}")
    if radius < 0:
        raise QuantplanError(f"The radius is a number of steps from the layer, so it cannot be {radius}.")
    neighbours = defaultdict(set)
    for source, target in picture.links:
        # An input such as a mask is next to every block, and brings none of them near.
        if source.style is not PORT and target.style is not PORT:
            neighbours[source].add(target)
            neighbours[target].add(source)
    kept, rim = {named[layer]}, {named[layer]}
    for _ in range(min(radius, len(picture.boxes))):
        rim = {other for box in rim for other in neighbours[box]} - kept
        kept |= rim
    return replace(_keep(picture, kept), centre=named[layer])


def _keep(picture: Picture, kept: set[Box]) -> Picture:
    links = {pair: arrivals for pair, arrivals in picture.links.items() if not kept.isdisjoint(pair)}
    before = {source: _outline(source) for source, _ in links if source not in kept}
    after = {target: _outline(target) for _, target in links if target not in kept}
    # Outlines go before and after the rest, or they would cut a module's frame in two.
    boxes = [*before.values(), *(box for box in picture.boxes if box in kept), *after.values()]
    return replace(picture, boxes=boxes, links={(before.get(a, a), after.get(b, b)): links[a, b] for a, b in links})


def _outline(box: Box) -> Box:
    if box.style is PORT:
        return box
    return Box((f"/{box.name}",), style=OUTSIDE, form="pill", tooltip=box.tooltip, names=box.names, key=box)
