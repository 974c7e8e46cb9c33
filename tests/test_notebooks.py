"""Runs each notebook from top to bottom, in a kernel of its own."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.marks import needs_sound_exporter

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PROGRESS_BAR = '<pre style="white-space:pre;'  # how rich's output starts


def run(name, folder, then=""):
    """Everything that the notebook printed, and the HTML of everything that it showed."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    client = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}})
    # Its stand-in for an Output widget writes to the socket that it waits on, and can then sleep through the reply.
    client.widget_registry.clear()
    client.clear_output = lambda *_: None  # without that stand-in, a progress bar would clear its whole cell
    # One thread, as in the other tests: torch's threads wait for each other when the cores are busy.
    client.execute(env={**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert list(folder.iterdir()) == []
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    shown = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    return printed, [html for html in shown if not html.startswith(PROGRESS_BAR)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_explore_a_model(tmp_path):
    printed, shown = run("1-explore-a-model", tmp_path)
    assert "shortcuts: ['layer2.0.downsample.0', 'layer3.0.downsample.0', 'layer4.0.downsample.0']" in printed
    assert "20 of 21 layers" in printed
    assert len(shown) == 4
    assert all("<svg" in each for each in shown)
    assert "inner_blocks" in shown[2]


@needs_sound_exporter
def test_recipe_to_int8(tmp_path):
    use_the_controls = """
assert controls.result.layers["conv1"].weight.bits == 8 and not controls.result.layers["stem"].quantized
controls.children[0].value, controls.children[3].value = 3, False
assert controls.result.layers["stem"].weight.bits == 3
"""
    printed, shown = run("2-recipe-to-int8", tmp_path, use_the_controls)
    scores = {
        name: float(score) for name, score in re.findall(r"^(float|int8|ONNX Runtime):? +([\d.]+)%", printed, re.M)
    }
    assert scores["float"] > 70
    assert min(scores["int8"], scores["ONNX Runtime"]) > scores["float"] - 2
    assert any("to uint8" in each for each in shown)
    assert "Using the recipe onnx-cnn" in printed


def test_plan_70b(tmp_path):
    printed, (table, picture, diff, split, tuned) = run("3-plan-70b", tmp_path)
    assert "70.6B parameters" in printed
    assert "560 layers in the recipe" in printed
    assert "model.layers.{0-79}.mlp.down_proj" in table
    assert "model.layers.{0-3}.mlp.down_proj" in diff
    counts = [re.findall("\N{MULTIPLICATION SIGN} (\\d+)", each) for each in (picture, split)]
    assert [sorted(each) for each in counts] == [["80"], ["4", "76"]]

    assert "model.layers.0.mlp.down_proj" in tuned
    rows = re.findall(r"^\w+ +(\d+) kB +KL (\S+)", printed, re.M)
    (budget, by_recipe), (size, damage), (less, more) = ((int(size), float(damage)) for size, damage in rows)
    assert less < size <= budget
    assert damage < min(by_recipe, more)
