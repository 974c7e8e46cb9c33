"""What Jupyter is given to show."""

import subprocess
import sys
from html import escape

import torch
from IPython.core.formatters import DisplayFormatter

import quant
from analyzer import analyze, capture
from analyzer.draw import drawing
from tests import zoo
from tests.draw.reading import AWKWARD_NAMES, awkward


def shown(thing):
    return DisplayFormatter().format(thing)[0]["text/html"]


def test_graphs_and_facts():
    small = capture(*zoo.residual())
    assert "batch_norm" in shown(small)
    assert "shortcut" in shown(analyze(small))
    large = shown(capture(*zoo.llama(num_hidden_layers=6), "eager"))
    assert "q_proj/linear" in large
    assert "\N{MULTIPLICATION SIGN} 6" in large


def test_a_graph_too_large_to_draw_says_so(monkeypatch):
    monkeypatch.setattr(drawing, "MAX_BOXES", 3)
    assert "too large" in shown(capture(*zoo.residual()))


def test_plans_and_diffs_keep_names_as_text():
    old, new = (quant.make_plan(awkward(), torch.ones(1, 4), recipe) for recipe in ("int8", "int4"))
    for html in (shown(old), shown(quant.diff_plans(old, new))):
        assert all(escape(name) in html for name in AWKWARD_NAMES)
        assert "<script" not in html
    assert "int4 / channel" in shown(quant.diff_plans(old, new))
    assert "the same" in shown(quant.diff_plans(old, old))


def test_a_saved_plan_shows_itself_without_heavy_imports(tmp_path):
    quant.make_plan(*zoo.residual()).save(tmp_path / "plan.yaml")
    code = (
        "import sys, quant, quant.cli.app; quant.cli.app.build(); quant.load_plan(sys.argv[1])._repr_html_();"
        "print({'torch', 'matplotlib', 'pygraphviz'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "plan.yaml"], capture_output=True, text=True)
    assert done.stdout.strip() == "set()", done.stderr
