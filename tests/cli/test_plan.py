import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.jit._serialization import save
from torch.jit._trace import trace

import quant
from quant.sources.models.loading import load_model
from tests import zoo

ROOT = Path(__file__).parents[2]
RESIDUAL = "tests.zoo:residual"
FACTORY = """
from torch import nn
def net():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 2))
def broken():
    raise RuntimeError("out of luck")
"""


def test_plan_prints_a_table_and_writes_the_same_bytes_each_time(cli):
    status, out, err = cli("plan", "torchvision:resnet18", "--input", "1x3x32x32", "-o", "a.yaml")
    assert (status, err) == (0, "Wrote a.yaml.\n")
    assert "layer1.{0-1}.conv1" in out
    assert "16 layers quantized, 5 skipped" in out
    cli("plan", "torchvision:resnet18", "--input", "1x3x32x32", "-o", "b.yaml")
    assert Path("a.yaml").read_bytes() == Path("b.yaml").read_bytes()


def test_explain_gives_the_chain_of_ops(cli):
    cli("plan", RESIDUAL, "-o", "plan.yaml")
    status, out, _ = cli("explain", "plan.yaml", "a")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[-2:]] == ["batch_norm", "relu"]
    assert out.splitlines()[-1].endswith("[0, inf]")
    assert "zoo.py:" in out
    assert cli("explain", "plan.yaml", "sdie")[::2] == (
        2,
        "error: The plan has no layer 'sdie'. Did you mean 'side'?\n",
    )


def test_diff(cli):
    cli("plan", RESIDUAL, "-o", "old.yaml")
    cli("plan", RESIDUAL, "-o", "same.yaml", "--frontend", "eager")
    cli("plan", RESIDUAL, "-o", "new.yaml", "-r", "w8a8")
    assert cli("diff", "old.yaml", "same.yaml").status == 0
    status, out, _ = cli("diff", "old.yaml", "new.yaml")
    assert status == 1
    assert out.splitlines()[1].split() == ["a", "input", "uint8", "uint8", "dynamic", "/", "token"]


def test_help_explain_and_diff_import_nothing_heavy(cli):
    cli("plan", RESIDUAL, "-o", "plan.yaml")
    plan = str(Path("plan.yaml").resolve())
    code = (
        "import sys; from quant.cli.app import run\n"
        f"statuses = [run(a) for a in (['--help'], ['explain', {plan!r}, 'a'], ['diff', {plan!r}, {plan!r}])]\n"
        "print(statuses, {'torch', 'transformers', 'matplotlib', 'pygraphviz'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[0, 0, 0] set()"


def test_a_real_process_makes_no_noise():
    command = [sys.executable, "-m", "quant", "plan", "tests.zoo:gpt2", "--frontend", "jit"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stderr == "Add -o plan.yaml to save the plan.\n"


def test_a_folder_plans_alike_with_and_without_weights(cli):
    model, _ = zoo.mixtral()
    model.save_pretrained("model")
    cli("plan", "model", "-o", "with.yaml", "--frontend", "eager")
    Path("model/model.safetensors").unlink()
    config = Path("model/config.json")
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert "--no-weights" in cli("plan", "model").err
    assert cli("plan", "model", "--no-weights", "-o", "without.yaml").status == 0
    assert Path("with.yaml").read_text() == Path("without.yaml").read_text()


@pytest.mark.filterwarnings("ignore")
def test_other_ways_to_name_a_model(cli):
    Path("mine.py").write_text(FACTORY)
    save(trace(*zoo.residual()), "model.pt")
    assert "1 layers quantized, 2 skipped" in cli("plan", "mine.py:net", "--input", "2x4").out
    assert "2 layers quantized, 3 skipped" in cli("plan", "model.pt", "--input", "1x3x8x8").out
    assert "16 layers quantized, 5 skipped" in cli("plan", "timm:resnet18", "--frontend", "eager").out


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pth"])
def test_a_checkpoint_is_loaded(tmp_path, file):
    state = {key: value + 1 for key, value in zoo.residual()[0].state_dict().items()}
    if file.endswith("pth"):
        torch.save(
            {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / file
        )
    else:
        save_file(state, tmp_path / file)
    torch.testing.assert_close(dict(load_model(RESIDUAL, checkpoint=tmp_path / file).model.state_dict()), state)


def test_names_stay_text_in_the_terminal(cli):
    plan = quant.make_plan(*zoo.residual())
    plan.save("old.yaml")
    plan.layers["[red]x\x1b[2J"] = plan.layers.pop("a")
    plan.save("new.yaml")
    assert "[red]x\\x1b[2J" in cli("diff", "old.yaml", "new.yaml").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["torchvision:resnet51"], "Did you mean 'resnet50'"),
        (["timm:resnet_18"], "timm has no model"),
        (["./no/such/folder"], "Cannot find the model"),
        (["nowhere.py:net"], "no file nowhere.py"),
        (["no_package:net"], "Cannot import no_package"),
        (["mine.py:nett"], "Did you mean 'net'"),
        (["mine.py:broken"], "out of luck"),
        (["mine.py:net"], "--input"),
        (["mine.py"], "as TorchScript"),
        (["pickled.pt"], "not a TorchScript file"),
        (["remote"], "--trust-remote-code"),
        (["mine.py:net", "--input", "1x5"], "failed on the example (1x5:float32)"),
        (["mine.py:net", "--input", "1by4"], "Write it like"),
        (["mine.py:net", "--input", "1x4:floot"], "Unknown dtype"),
        (["mine.py:net", "--input", "99999x99999x9"], "elements"),
        (["mine.py:net", "--input", "1x4", "--input", "y=1x4"], "a name of its own"),
        (["mine.py:net", "--checkpoint", "pickled.pt"], "--allow-pickle"),
        (["mine.py:net", "--checkpoint", "other.pt"], "missing: 0.weight"),
        ([RESIDUAL, "--frontend", "fx"], "auto, jit, eager"),
        ([RESIDUAL, "-r", "int7"], "No recipe"),
        ([RESIDUAL, "-o", "nowhere/plan.yaml"], "no folder"),
        ([RESIDUAL, "-o", "remote"], "not a regular file"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_output(cli, arguments, message):
    Path("plan.yaml").write_text("old")
    Path("mine.py").write_text(FACTORY)
    Path("remote").mkdir()
    Path("remote/config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "code.Config"}}))
    torch.save(torch.nn.Linear(2, 2), "pickled.pt")
    torch.save({"w": torch.ones(1)}, "other.pt")
    status, out, err = cli("plan", "-o", "plan.yaml", *arguments)
    assert (status, out, err.count("\n"), Path("plan.yaml").read_text()) == (2, "", 1, "old")
    assert message in err


def test_a_missing_extra_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    status, _, err = cli("plan", "timm:resnet18")
    assert status == 2
    assert "pip install '.[timm]'" in err
