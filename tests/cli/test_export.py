import json
from pathlib import Path

import pytest

from tests.backends.cases import plan_for


def test_writes_the_file_and_lists_what_is_lost(cli):
    plan_for("experts", "w8a8").save("plan.yaml")
    status, out, err = cli("export", "plan.yaml", "--to", "bitsandbytes", "-o", "bnb.json", "--json", "said.json")
    assert status == 0
    assert sum(gap["in_float"] for gap in json.loads(Path("said.json").read_text())["gaps"]) == 4
    assert json.loads(Path("bnb.json").read_text())["load_in_8bit"]
    row = next(line for line in out.splitlines() if line.startswith("model.layers.{0-1}.mlp.experts.down_proj"))
    assert "65.5 kB" in row and "%" in row and "fused experts" in row
    assert "8 of the plan's 12" in out
    assert "4 of them stay in float" in err


def test_a_full_export_has_no_table_and_no_warning(cli):
    plan_for("dense").save("plan.yaml")
    outcome = cli("export", "plan.yaml", "--to", "llm-compressor", "-o", "recipe.yaml")
    assert outcome == (
        0,
        "llm-compressor will quantize 14 of the plan's 14 quantized layers.\n",
        "Wrote recipe.yaml.\n",
    )


@pytest.mark.parametrize(
    ("plan", "to", "output", "words"),
    [
        ("plan.yaml", "torchao", "plan.yaml", "the plan itself"),
        ("plan.yaml", "gguf", "old.json", "Unknown toolkit"),
        ("missing.yaml", "torchao", "old.json", "Cannot read"),
        ("old.json", "torchao", "new.json", "not a plan"),
        ("plan.yaml", "torchao", "nowhere/new.json", "no folder"),
    ],
)
def test_bad_input_loses_nothing(cli, plan, to, output, words):
    plan_for("cnn").save("plan.yaml")
    Path("old.json").write_text("{}")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, err = cli("export", plan, "--to", to, "-o", output)
    assert status == 2 and words in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
