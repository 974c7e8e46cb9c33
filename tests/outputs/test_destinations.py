"""A result replaces all of an earlier result of ours, and nothing else."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import quant
from quant import QuantplanError
from tests import zoo
from tests.pipeline.formats import windows
from tests.sources.support import with_tokenizer

FOLDERS = {"quantplan": "w8a8", "compressed-tensors": "vllm-w8a16", "onnx": "onnx-transformer"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def never_run(make=zoo.llama):
    model, example = make()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    return model, [example]


def small():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval(), list(torch.randn(6, 4, 32))


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("compressed-tensors", "model.safetensors"),
        ("compressed-tensors", "model_finetuned.safetensors"),
        ("compressed-tensors", "model.safetensors.index.json"),
        ("compressed-tensors", "config.json"),
        ("onnx", "config.json"),
        ("onnx", "decoder_model.onnx"),
        ("quantplan", "quantized.safetensors"),
        ("quantplan", "plan.yaml"),
    ],
)
def test_a_folder_with_someone_else_s_file_is_refused_at_once(tmp_path, format, name):
    (tmp_path / name).write_text("theirs")
    with pytest.raises(QuantplanError, match=f"holds {name}, which quantplan did not write"):
        quant.quantize(*never_run(), tmp_path, format=format)
    assert contents(tmp_path) == {name: b"theirs"}


def test_another_model_s_tokenizer_is_not_overwritten(tmp_path):
    with_tokenizer(tmp_path / "model", zoo.llama)
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("theirs")
    with pytest.raises(QuantplanError, match=r"holds tokenizer\.json"):
        quant.quantize(str(tmp_path / "model"), None, out, "vllm-w8a16")
    assert contents(out) == {"tokenizer.json": b"theirs"}


def test_a_rerun_leaves_nothing_of_the_earlier_result_and_all_of_the_user_s(tmp_path, monkeypatch):
    with_tokenizer(tmp_path / "model", zoo.llama)
    out, (other, example) = tmp_path / "out", zoo.llama()
    with monkeypatch.context() as patch:
        patch.setattr("quant.writers.hub_folder.SHARD_BYTES", 20_000)
        quant.quantize(str(tmp_path / "model"), None, out, "vllm-w8a16", check=False)
    assert {"tokenizer.json", "model.safetensors.index.json"} <= contents(out).keys()
    (out / "notes.txt").write_text("mine")

    for format in ("compressed-tensors", "quantplan", "compressed-tensors"):
        for folder in (out, tmp_path / format):
            quant.quantize(other, [example], folder, FOLDERS[format], format=format, check=False)
        assert contents(out).keys() == contents(tmp_path / format).keys() | {"notes.txt"}


def test_a_file_of_ours_that_the_user_has_changed_is_theirs(tmp_path):
    model, example = zoo.llama()
    quant.quantize(model, [example], tmp_path, "vllm-w8a16", check=False)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text() + "\n")
    before = contents(tmp_path)
    with pytest.raises(QuantplanError, match=r"holds config\.json"):
        quant.quantize(model, [example], tmp_path, "vllm-w8a16")
    assert contents(tmp_path) == before


def test_a_recipe_that_is_named_like_the_plan_stays(tmp_path):
    recipe, out = tmp_path / "model.plan.yaml", tmp_path / "model.onnx"
    recipe.write_text("extends: onnx-transformer\n")
    for _ in range(2):
        plan = quant.quantize(*small(), out, recipe, check=False).plan
    assert recipe.read_text() == "extends: onnx-transformer\n"
    assert quant.load_plan(tmp_path / "model.onnx.plan.yaml").layers == plan.layers
    assert len(os.listdir(tmp_path)) == 3


def test_a_plan_that_cannot_be_replaced_is_refused_before_the_result_is_touched(tmp_path):
    quant.quantize(*small(), tmp_path / "model.onnx", check=False)
    (tmp_path / "model.plan.yaml").chmod(0o444)
    before = contents(tmp_path)
    with pytest.raises(QuantplanError, match="read-only"):
        quant.quantize(*never_run(), tmp_path / "model.onnx")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["m.tflite", "m.pte", "m.engine", "m.safetensors", "m.pt", "m.h5", "m.BIN"])
def test_the_suffix_of_another_format_is_refused(tmp_path, name):
    with pytest.raises(QuantplanError, match=f"writes no {Path(name).suffix} files"):
        quant.quantize(*never_run(), tmp_path / name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["Qwen2.5-7B", "model.v2", "model.int8", "model.out", "model.final/"])
def test_a_folder_may_have_a_dot_in_its_name(tmp_path, name):
    quant.quantize(*small(), f"{tmp_path}/{name}", check=False)
    assert (tmp_path / name / "quantized.safetensors").is_file()


def test_a_folder_gets_the_format_that_the_recipe_s_target_loads(tmp_path):
    outcome = quant.quantize(zoo.llama(vocab_size=256)[0], windows(2), tmp_path, "vllm-w8a16", check=False)
    assert outcome.format == "compressed-tensors"
    assert "quantization_config" in (tmp_path / "config.json").read_text()


def test_a_collapsed_result_exits_with_1_and_replaces_nothing(cli, tmp_path):
    Path("two.yaml").write_text("skip: []\nweights: {bits: 2}\nactivations: {bits: 2, mode: dynamic}\n")
    command = ("quantize", "tests.zoo:llama", "-o", "out", "-r")
    assert cli(*command, "two.yaml").status == 1
    assert os.listdir("out") and not os.path.exists("out.collapsed")
    assert cli(*command, "w8a8").status == 0
    before = contents(tmp_path / "out")
    for _ in range(2):
        status, _, err = cli(*command, "two.yaml")
        assert status == 1 and "out is left as it was" in err
    assert contents(tmp_path / "out") == before
    assert sorted(os.listdir()) == ["out", "out.collapsed", "two.yaml"]
    assert quant.load_plan("out.collapsed/plan.yaml").layers["lm_head"].weight.bits == 2
    assert cli(*command, "w8a8").status == 0
    assert sorted(os.listdir()) == ["out", "two.yaml"]


@pytest.mark.parametrize(
    ("output", "report"),
    [
        ("out", "out/quantized.safetensors"),
        ("out", "out/plan.yaml"),
        ("out", "out/config.json"),
        ("m.onnx", "m.plan.yaml"),
        ("m.onnx", "m.onnx.data"),
    ],
)
def test_the_json_report_replaces_no_file_of_the_result(cli, output, report):
    status, _, err = cli("quantize", "tests.zoo:llama", "-o", output, "--json", report)
    assert (status, os.listdir()) == (2, []) and "a file of the result" in err


def test_the_json_report_replaces_no_file_that_was_copied(cli, tmp_path):
    with_tokenizer(tmp_path / "model", zoo.llama)
    command = ("quantize", "model", "-r", "vllm-w8a16", "--samples", 2, "--length", 4, "-o", "out", "--json")
    assert [cli(*command, f"out/{name}.json").status for name in ("tokenizer", "result", "result")] == [2, 0, 0]
    assert Path("out/tokenizer.json").read_bytes() == Path("model/tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("output", "message"),
    [("", "empty name"), ("loop", "back to itself"), ("m.onnx/", "a folder"), ("taken", "in the way")],
)
def test_odd_outputs_are_refused(cli, output, message):
    Path("loop").symlink_to("loop")
    Path(".taken.quantplan").mkdir()
    Path(".taken.quantplan/mine").touch()
    status, _, err = cli("quantize", "tests.zoo:llama", "-o", output)
    assert status == 2 and message in err
    assert sorted(map(str, Path().rglob("*"))) == [".taken.quantplan", ".taken.quantplan/mine", "loop"]


def test_the_steps_have_the_command_s_guards(tmp_path):
    model, [example, *_] = small()
    prepared = quant.prepare(model, quant.make_plan(model, example, "w8a8"), example)
    (tmp_path / "weights.pt").write_text("mine")
    with pytest.raises(QuantplanError, match=r"no \.pt files"):
        quant.export_onnx(prepared, example, tmp_path / "weights.pt")
    with pytest.raises(QuantplanError, match="named like a file of format onnx"):
        quant.save(prepared, tmp_path / "model.onnx")
    assert contents(tmp_path) == {"weights.pt": b"mine"}


def test_a_plan_that_was_edited_in_its_folder_is_not_replaced(tmp_path):
    plan = quant.quantize(*small(), tmp_path, {"skip": []}, check=False).plan
    plan.layers["0"].action = "skip"
    plan.save(tmp_path / "plan.yaml")
    with pytest.raises(QuantplanError, match="was edited"):
        quant.quantize(*small(), tmp_path)
    assert quant.load_plan(tmp_path / "plan.yaml").layers["0"].action == "skip"
