"""The draw and report commands."""

from pathlib import Path

import numpy
import pytest

from tests import zoo
from tests.draw.reading import texts

MODEL = "tests.zoo:residual"


def shown(name="graph.svg"):
    return texts(Path(name).read_bytes())


def test_draw_by_recipe_and_by_plan(cli):
    assert cli("draw", MODEL, "-o", "graph.svg") == (0, "", "Wrote graph.svg, with 8 boxes.\n")
    assert "w int8 · in uint8" in shown()
    cli("plan", MODEL, "-r", "int4", "-o", "plan.yaml")
    cli("draw", MODEL, "--plan", "plan.yaml", "-o", "graph.svg")
    cli("draw", MODEL, "-r", "int4", "-o", "same.svg")
    assert "w int4 · in uint4" in shown()
    assert shown("same.svg") == shown()


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ("--view ops", "norm/batch_norm", "norm"),
        ("--op relu --op mean", "mean", "add"),
        ("--module side", "shortcut", "last"),
        ("--around head --radius 1", "add", "stem"),
        ("--detail names", "side", "float"),
        ("--prepared", "not calibrated", "w int8 · in uint8"),
    ],
)
def test_views(cli, options, present, absent):
    assert cli("draw", MODEL, "-o", "graph.svg", *options.split()).status == 0
    assert present in shown()
    assert absent not in shown()


def test_data_is_measured(cli):
    numpy.savez("data.npz", x=numpy.full((2, 3, 8, 8), 1.5, "float32"))
    assert cli("report", MODEL, "--data", "data.npz", "-o", "report.html").status == 0
    assert '["Measured input range", "[1.5, 1.5]"]' in Path("report.html").read_text(encoding="utf-8")
    assert cli("draw", MODEL, "--data", "data.npz", "-o", "graph.svg").status == 0
    assert "to uint8" in shown()
    assert "not calibrated" not in shown()


def test_without_weights(cli):
    zoo.llama()[0].config.save_pretrained("llama")
    assert cli("draw", "llama", "--no-weights", "--no-fold", "-o", "graph.svg").status == 0
    assert shown().count("q_proj") == 2
    assert cli("report", "llama", "--no-weights", "-o", "report.html") == (0, "", "Wrote report.html.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("draw missing:model -o graph.jpg", ".svg, .png or .dot"),
        ("draw missing:model -o nowhere/graph.svg", "no folder"),
        ("draw missing:model -o old.svg --view all", "layers, ops"),
        ("report missing:model -o old.svg --plan missing.yaml", "missing.yaml"),
        ("draw tests.zoo:bert -o old.svg --plan plan.yaml", "another model"),
        ("report tests.zoo:bert -o old.svg --plan plan.yaml", "another model"),
        (f"draw {MODEL} -o old.svg --around sid", "Did you mean 'side'"),
        (f"report {MODEL} -o old.svg --module nothing", "nothing in a module"),
    ],
)
def test_bad_input_is_refused_and_overwrites_nothing(cli, arguments, message):
    cli("plan", MODEL, "-o", "plan.yaml")
    Path("old.svg").write_text("kept")
    result = cli(*arguments.split())
    assert result.status == 2
    assert message in result.err
    assert Path("old.svg").read_text() == "kept"
