"""`evaluate` on results of ours and of other tools."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import quant
from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from quant.writers.mlx import runtime
from tests import llama_cpp, stand_ins, zoo
from tests.llama_cpp import needs_binding, needs_llama_cpp
from tests.marks import needs_current_loader, needs_sound_exporter
from tests.runtime.support import error, run
from tests.writers import on_mlx
from tests.writers.on_mlx import needs_mlx


def kl(model, other, batches):
    """Written out plainly, to compare with."""
    with torch.no_grad():
        rows = [torch.cat([each(batch) for batch in batches]).flatten(0, -2).log_softmax(-1) for each in (model, other)]
    return float((rows[0].exp() * (rows[0] - rows[1])).sum(1).mean())


def logits_of(model):
    return lambda batch: model(**batch).logits


@needs_current_loader
@pytest.mark.parametrize(
    ("output", "recipe"),
    [("own", "w8a8"), ("served", "vllm-w8a8"), ("mac", "mlx"), ("model.onnx", "onnx-w4"), ("model.gguf", "gguf")],
)
def test_it_repeats_the_check_of_quantize(tmp_path, output, recipe):
    model, _ = llama_cpp.build("llama", num_hidden_layers=1)
    base = {"base": llama_cpp.write_base(tmp_path / "base.gguf", model, "llama")} if recipe == "gguf" else {}
    batches = [{"input_ids": torch.randint(256, (2, 16))} for _ in range(2)]
    outcome = quant.quantize(model, batches, tmp_path / output, recipe, cache=False, **base)
    assert outcome.checked_on.startswith("the calibration data")
    found = quant.evaluate(model, outcome.path, batches, **base)
    assert (found.format, found.size, found.checked_by) == (outcome.format, outcome.size, outcome.checked_by)
    assert found.figures == pytest.approx(outcome.evaluation.figures, rel=1e-3)

    other, _ = llama_cpp.build("llama", num_hidden_layers=1, vocab_size=300)
    with pytest.raises(QuantplanError, match=r"made from|made for|the very weights"):
        quant.evaluate(other, outcome.path, batches, **base)


@needs_sound_exporter
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_it_names_the_layer_that_spoils_a_file_of_the_runtimes_own_quantizer(tmp_path, form):
    from onnxruntime import quantization as theirs

    model = nn.Sequential(*(part for _ in range(5) for part in (nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.ReLU())))
    model[4].weight.data[0] = -20  # ReLU takes that channel away, but it sets the one scale of all weights
    model, images, plain = model[:-1].eval(), torch.rand(4, 8, 6, 6), tmp_path / "float.onnx"
    torch.onnx.export(model, (images[:1],), plain, input_names=["pixels"], external_data=False, verbose=False)

    class Reader(theirs.CalibrationDataReader):
        feeds = ({"pixels": each[None].numpy()} for each in images)

        def get_next(self):
            return next(self.feeds, None)

    theirs.quantize_static(plain, path := tmp_path / "theirs.onnx", Reader(), theirs.QuantFormat[form])
    found = quant.evaluate(model, path, [images])
    session = onnxruntime.InferenceSession(path)
    outputs = np.concatenate([session.run(None, {"pixels": each[None].numpy()})[0] for each in images])
    assert found.errors["output"] == pytest.approx(error(torch.tensor(outputs), run(model, images)), rel=1e-3)
    assert found.runtime_figures["error_grows_at"][0]["layers"] == ["4"] and "time" not in found.runtime_figures
    assert quant.evaluate(model, plain, [images]).errors["output"] < 1e-5
    with pytest.raises(QuantplanError, match="of the size 1x8x6x6, and the data has 1x8x7x7"):
        quant.evaluate(model, path, [torch.rand(1, 8, 7, 7)])


@needs_sound_exporter
def test_an_early_shortcut_is_blamed_and_an_added_label_and_softmax_are_not(tmp_path):
    def forward(m, x):
        return m.head(m.shortcut(x) + m.second(m.first(x).relu()))

    layers = {name: nn.Linear(16, 16) for name in ("shortcut", "first", "second", "head")}
    model, rows, path = zoo.Lambda(forward, **layers), torch.randn(32, 16), tmp_path / "model.onnx"
    theirs = zoo.Lambda(lambda m, x: ((y := m.model(x)).argmax(1), y.softmax(1)), model=copy.deepcopy(model)).eval()
    torch.onnx.export(theirs, (rows,), path, verbose=False)
    found = quant.evaluate(model, path, [rows])
    assert (found.verdict, found.runtime_figures["error_grows_at"]) == ("kept", []) and found.damage < 1e-6
    theirs.model.shortcut.weight.data.round_(decimals=1)
    torch.onnx.export(theirs, (rows,), path, verbose=False)
    rises = quant.evaluate(model, path, [rows]).runtime_figures["error_grows_at"]
    assert rises[0]["layers"] == ["shortcut", "second"]


@needs_sound_exporter
def test_a_file_with_a_fixed_length_fewer_outputs_and_narrow_integers_is_fed_as_it_wants(tmp_path):
    model, _ = zoo.language("BertModel", num_hidden_layers=1)

    class Theirs(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, attention_mask, input_ids, token_type_ids):
            return self.model(input_ids, attention_mask, token_type_ids).last_hidden_state

    ones = [torch.ones(3, 10, dtype=torch.int32) for _ in range(3)]
    names = {"input_names": ["attention_mask", "input_ids", "token_type_ids"], "output_names": ["last_hidden_state"]}
    torch.onnx.export(Theirs().eval(), tuple(ones), tmp_path / "model.onnx", verbose=False, **names)
    found = quant.evaluate(model, tmp_path, [zoo.tokens(6), zoo.tokens(14, 4)])
    assert found.errors.keys() == {"last_hidden_state"} and found.errors["last_hidden_state"] < 1e-5


@needs_mlx
@needs_current_loader
@pytest.mark.parametrize(("family", "mode"), [("llama", "affine"), ("qwen3_moe", "affine"), ("llama", "mxfp4")])
def test_a_folder_in_the_layout_of_mlx_lm(tmp_path, monkeypatch, family, mode):
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    model, batches, folder = on_mlx.build(family), on_mlx.windows(2), tmp_path / "theirs"
    model.save_pretrained(tmp_path / "float")
    settings = {"rope_theta": model.config.rope_parameters["rope_theta"], "num_experts": 4, "head_dim": 32}
    loaded, config = quantize_model(*load_model(tmp_path / "float", model_config=settings), 32, 4, mode)
    save_model(folder, loaded)
    save_config(config, folder / "config.json")
    expected = kl(logits_of(model), lambda batch: on_mlx.mlx_logits(folder, batch), batches)
    assert quant.evaluate(model, folder, batches).damage == pytest.approx(expected, rel=1e-3)

    monkeypatch.setattr(runtime, "affordable_tokens", lambda parameters: 1)
    slowly = quant.evaluate(model, folder, batches)
    monkeypatch.setattr(runtime, "is_installed", lambda: False)
    if mode == "affine":
        assert slowly.damage == pytest.approx(expected, rel=1e-3) == quant.evaluate(model, folder, batches).damage
    else:
        assert slowly.warnings[0].startswith("Only a few tokens") and slowly.verdict != "kept"
        with pytest.raises(QuantplanError, match="only mlx-lm reads, and mlx-lm is not installed"):
            quant.evaluate(model, folder, batches)


@needs_current_loader
def test_a_folder_with_reordered_groups_and_a_head_of_its_own(tmp_path):
    """As GPTQ with `actorder: group` leaves one, after a transform that has untied the head."""
    (model, _), batches = zoo.llama(tie_word_embeddings=True, hidden_size=64), [zoo.tokens(12, 2)]
    recipe = {"extends": "vllm-w4a16", "weights": {"rounding": "nearest", "group_size": 32}}
    folder = quant.quantize(model, batches, tmp_path / "theirs", recipe, check=False).path
    loaded = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(folder, tmp_path / "copy"))
    loaded(**batches[0])  # which unpacks its weights
    (changed := copy.deepcopy(model)).load_state_dict(loaded.state_dict(), strict=False)
    tensors, name = load_file(tmp_path / "copy/model.safetensors"), "model.layers.0.self_attn.q_proj"
    tensors[f"{name}.weight_g_idx"] = groups = torch.arange(64, dtype=torch.int32) % 2
    tensors["lm_head.weight"] = 3 * model.lm_head.weight.detach()
    save_file(tensors, folder / "model.safetensors")
    scales = tensors[f"{name}.weight_scale"]
    changed.get_submodule(name).weight.data *= scales[:, groups] / scales.repeat_interleave(32, 1)
    changed.lm_head.weight = nn.Parameter(tensors["lm_head.weight"])
    expected = kl(logits_of(model), logits_of(changed), batches)
    assert quant.evaluate(model, folder, batches).damage == pytest.approx(expected, rel=1e-3)

    config = json.loads((folder / "config.json").read_text())
    for change, message in (({"transform_config": {"a": 1}}, "cannot follow"), ({"quant_method": "awq"}, "by awq")):
        settings = config | {"quantization_config": config["quantization_config"] | change}
        (folder / "config.json").write_text(json.dumps(settings))
        with pytest.raises(QuantplanError, match=message):
            quant.evaluate(model, folder, batches)


@needs_llama_cpp
@needs_binding
def test_a_file_of_llama_quantize_needs_no_converter(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "LLAMA_CPP", str(llama_cpp.stand_in_checkout(tmp_path / "c", llama_cpp.build("llama")[0], "1/0"))
    )
    model, _ = llama_cpp.build("llama")
    base, path = llama_cpp.write_base(tmp_path / "base.gguf", model, "llama"), tmp_path / "theirs.gguf"
    llama_cpp.run("llama-quantize", base, path, "Q4_0")
    tokens, theirs = llama_cpp.logits_of(path)
    found = quant.evaluate(model, path, [{"input_ids": tokens}])
    assert found.damage == pytest.approx(kl(logits_of(model), lambda _: theirs, [{"input_ids": tokens}]), rel=0.05)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(QuantplanError, match="no whole GGUF file"):
        quant.evaluate(model, path, [{"input_ids": tokens}])


@pytest.mark.parametrize(
    ("files", "result", "message"),
    [
        ([], "absent", "There is no file or folder"),
        (["a.bin"], "a.bin", "Cannot tell what"),
        (["a.onnx", "b.onnx"], ".", "holds several results"),
        (["config.json"], ".", "holds no quantized model"),
        (["a.onnx"], "a.onnx", "ONNX Runtime cannot load"),
    ],
)
def test_what_is_no_result_is_refused(tmp_path, files, result, message):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(QuantplanError, match=message):
        quant.evaluate(nn.Linear(4, 4), tmp_path / result, [torch.randn(2, 4)])


FACTORY = """
import torch

def build():
    '''It tells which colour is the strongest.'''
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3, bias=False))
    model[2].weight.data = 10 * torch.eye(3)
    return model, torch.rand(1, 3, 8, 8)
"""


@pytest.mark.parametrize("names", ["012", "123", ["a", "b", "c"], ["1", "10", "2"]])
@pytest.mark.parametrize("layout", ["folders", "nested", "table"])
def test_labels_give_the_accuracy(cli, names, layout):
    Path("colours.py").write_text(FACTORY)
    rows = ["file,Label"]
    for number in range(12):
        label = names[number % 3 if number < 9 else (number + 1) % 3]  # the last three are wrong
        path = Path("data", {"folders": label, "nested": f"{label}/images", "table": "all"}[layout], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), ["red", "lime", "blue"][number % 3]).save(path)
        rows.append(f"{path.relative_to('data')},{label}")
    Path(path.parent, "0-damaged.png").write_text("no image")
    if layout == "table":
        Path("data/labels.csv").write_text("\n".join([*rows, "all/0.png,"]))
    Path("recipe.yaml").write_text("skip: []")
    assert cli("quantize", "colours.py:build", "--data", "data", "-r", "recipe.yaml", "-o", "out").status == 0
    result = cli("evaluate", "colours.py:build", "out", "--data", "data", "--labels", "--json", "found.json")
    assert "accuracy         75.0% of 12 labelled samples (float: 75.0%)" in result.out, result
    assert ("in this order" in result.err) == (names != "012")
    assert json.loads(Path("found.json").read_text())["evaluation"]["figures"]["accuracy"] == 0.75


def test_labels_of_text_go_by_the_models_names_and_a_collapse_gives_the_status_1(cli):
    stand_ins.text_classifier(Path("model"))
    stand_ins.table_of_text(Path("plain.tsv"))
    source = load_model("model")
    choices = [int(run(source.model, batch).argmax()) for batch in read_batches("plain.tsv", source, 16)]
    texts = [line.partition("\t")[0] for line in Path("plain.tsv").read_text().splitlines()[1:]]
    labels = [f"label_{choice if at else 1 - choice}" for at, choice in enumerate(choices)]
    Path("data.jsonl").write_text(
        "\n".join(json.dumps({"label": b, "text": a, "note": "x"}) for a, b in zip(texts, labels, strict=True))
    )
    for number, (text, label) in enumerate(zip(texts, labels, strict=True)):
        Path("data", label).mkdir(parents=True, exist_ok=True)
        Path("data", label, f"{number}.txt").write_text(text)
    cli("quantize", "model", "--data", "plain.tsv", "-r", "vllm-w8a16", "-o", "out")
    for data in (["data.jsonl"], ["data.jsonl", "--column", "2"], ["data"]):
        assert "(float: 93.8%)" in cli("evaluate", "model", "out", "--data", *data, "--labels").out

    Path("data.jsonl").write_text('{"text": "aa bb", "label": "good"}')
    assert (
        "Cannot tell which of the model's 2 classes"
        in cli("evaluate", "model", "out", "--data", "data.jsonl", "--labels").err
    )
    assert (
        "part of the result" in cli("evaluate", "model", "out", "--data", "plain.tsv", "--json", "out/config.json").err
    )
    tensors = load_file("out/model.safetensors")
    save_file(tensors | {"classifier.bias": torch.tensor([9.0, -9.0])}, "out/model.safetensors")
    assert cli("evaluate", "model", "out", "--data", "plain.tsv").status == 1
