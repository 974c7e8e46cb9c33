"""How graphs and tables show themselves in Jupyter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape

from ..ir.graph import Graph, Node, Value
from .boxes import LAYER, Box, layer_path, op_path
from .dot import Wording
from .drawing import Drawing, NotDrawable
from .text import printable
from .views import View

_MAX_OPS_SHOWN = 50


def graph_html(graph: Graph) -> str:
    """Every op of a small graph. Of a large one, those that read a weight matrix, and the merges between them."""
    title = graph.modules.get("", "").rpartition(".")[2]
    if len(graph) <= _MAX_OPS_SHOWN:
        return _drawing_html(graph, View("ops"), [], Wording(title, [f"{len(graph)} ops"]))
    weights = {value for value in graph.parameters if len(value.shape or ()) > 1}
    boxes = []
    for node in graph:
        if any(value in weights for value in node.inputs):
            if node.op in ("t", "transpose", "permute", "to"):
                weights.update(node.outputs)
            else:
                boxes.append(Box(op_path(node.scope, node.op), (node,), LAYER, tooltip=(node.source,)))
    caption = f"The {len(boxes):,} of {len(graph):,} ops that read a weight, and the merges between them"
    return _drawing_html(graph, View(), boxes, Wording(title, [caption]))


def layers_html(
    graph: Graph,
    calls: Mapping[str, Sequence[Node]],
    roles: Mapping[str, Sequence[str]],
    single_sided: Callable[[Value], bool],
) -> str:
    """Named layers with their roles, and which tensors are never negative."""
    boxes = [
        Box(
            layer_path(name),
            tuple(nodes),
            LAYER,
            badges=tuple(roles[name]),
            tooltip=(nodes[0].op, nodes[0].source),
            names=(name,),
            key=(nodes[0].op, *map(single_sided, nodes[0].inputs)),
        )
        for name, nodes in calls.items()
        if nodes
    ]
    title = graph.modules.get("", "").rpartition(".")[2]
    return _drawing_html(graph, View(), boxes, Wording(title, [f"{len(calls):,} layers"], single_sided=single_sided))


def table_html(
    caption: Sequence[str], header: Sequence[str], rows: Iterable[Sequence[str]], marks: Iterable[str] | None = None
) -> str:
    """`marks` has a colour for each row's left edge."""
    rows = list(rows)

    def line(tag: str, cells: Sequence[str], mark: str) -> str:
        inner = "".join(f'<{tag} style="padding: 2px 10px; text-align: left">{_text(cell)}</{tag}>' for cell in cells)
        return f'<tr style="border-left: 10px solid {mark}">{inner}</tr>'

    colours = ["transparent"] * len(rows) if marks is None else marks
    body = "".join(line("td", cells, mark) for cells, mark in zip(rows, colours, strict=True))
    table = f'<table style="border-collapse: collapse">{line("th", header, "transparent")}{body}</table>'
    return _scrolling("".join(f"<p>{_text(text)}</p>" for text in caption) + table * bool(rows))


def _drawing_html(graph: Graph, view: View, boxes: Sequence[Box], wording: Wording) -> str:
    try:
        return Drawing(view.picture(graph, boxes), wording)._repr_html_()
    except NotDrawable as error:
        return f"<p>{_text(repr(graph))}</p><p>{_text(str(error))}</p>"


def _scrolling(html: str) -> str:
    # Those classes keep MathJax from reading a name with dollars in it as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-height: 600px; overflow: auto">{html}</div>'


def _text(text: str) -> str:
    return escape(printable(text))
