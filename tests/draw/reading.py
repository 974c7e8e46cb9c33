"""Reads a drawing back from what Graphviz made of it."""

from xml.etree import ElementTree

from pygraphviz import AGraph
from torch import nn

from tests.zoo import Lambda

SVG = "{http://www.w3.org/2000/svg}"
TITLE = "{http://www.w3.org/1999/xlink}title"

AWKWARD_NAMES = [
    "<script>alert(1)</script>",
    "a&b &amp; &#65;",
    "say \"hi\" and 'bye'",
    "x|y {z} {{ 1 }}",
    "слой 卷积 שכבה",
    "back\\slash \\N \\n\\",
    "$x^2$ --> ]]>",
]


def texts(svg):
    return [(text.text or "").replace("\xa0", " ").strip() for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def boxes(drawing):
    """Full name -> its id, the lines on it, its tooltip's lines and its fill."""
    found = {}
    for group in ElementTree.fromstring(drawing.svg).iter(f"{SVG}g"):
        if group.get("id") in drawing.boxes:
            name, *tooltip = next(group.iter(f"{SVG}a")).get(TITLE).split("\n")
            while name in found:
                name += "'"
            lines = [text.text.replace("\xa0", " ").strip() for text in group.iter(f"{SVG}text")]
            fill = next(each.get("fill") for each in group.iter() if each.get("fill"))
            found[name] = {"id": group.get("id"), "lines": lines, "tooltip": tooltip, "fill": fill}
    return found


def edges(drawing):
    """(from, to) -> the lines of the edge's tooltip."""
    names = {box["id"]: name for name, box in boxes(drawing).items()}
    graph = AGraph(string=drawing.dot)
    for edge in [edge for edge in graph.edges() if edge.attr["dir"] == "back"]:
        graph.remove_edge(edge)
        graph.add_edge(edge[1], edge[0], tooltip="back")
    return {
        (names[edge[0] if edge[0] in names else graph.predecessors(edge[0])[0]], names[edge[1]]): (
            edge.attr["tooltip"].split("&#10;")
        )
        for edge in graph.edges()
        if edge[1] in names
    }


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up, self.down = nn.Linear(width, 8), nn.Linear(8, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def stack(*blocks):
    return Lambda(
        lambda m, x: m.head(m.blocks(m.stem(x))),
        stem=nn.Linear(3, 4),
        blocks=nn.Sequential(*blocks),
        head=nn.Linear(4, 2),
    )


def awkward():
    """Each name is once a layer's and once a module's."""
    model = nn.Sequential()
    for name in AWKWARD_NAMES:
        inner = nn.Sequential()
        inner.add_module(name, nn.Linear(4, 4))
        inner.add_module("next", nn.Linear(4, 4))
        model.add_module(name, inner)
    return model
