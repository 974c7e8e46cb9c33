"""The figures and the verdict come from the file. Each test harms it between the writing and the check."""

import math

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import quant
from quant.writers import FILE_FORMATS
from tests import llama_cpp
from tests.llama_cpp import needs_binding
from tests.pipeline.formats import data_for, language_model, model_for, windows, written_as
from tests.writers.on_mlx import needs_mlx

RECIPES = {"compressed-tensors": "vllm-w8a16", "mlx": {"extends": "mlx", "weights": {"bits": 6}}}


def harm_safetensors(folder, part, change):
    [path] = folder.glob("*.safetensors")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    endings = {
        "norm": "1.input_layernorm.weight",
        "code": ("0.mlp.down_proj.weight:codes", "0.mlp.down_proj.weight_packed", "0.mlp.down_proj.weight"),
    }
    [name] = [name for name in tensors if name.endswith(endings[part])]
    change(tensors[name].numpy())
    save_file(tensors, path, metadata)


def harm_gguf(path, part, change):
    name = {"norm": "blk.1.attn_norm.weight", "code": "blk.0.ffn_down.weight"}[part]
    [tensor] = [each for each in llama_cpp.gguf.GGUFReader(path, "r+").tensors if each.name == name]
    change(tensor.data if part == "norm" else tensor.data[:, -8:])  # a block ends with its codes
    tensor.data.flush()


def harm_onnx(path, part, change):
    import onnx

    model = onnx.load(path)
    arrays = [(each, onnx.numpy_helper.to_array(each).copy()) for each in model.graph.initializer]
    if part == "norm":
        tensor, values = next(each for each in arrays if each[0].name.endswith("norm.weight"))
    else:
        tensor, values = next(each for each in arrays if each[1].dtype.kind in "iu" and each[1].shape == (64, 64))
    change(values)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, path)


def scrambled(values):
    values[...] = values[::-1].copy() * (3 if values.dtype.kind == "f" else 1)


@pytest.fixture(
    params=[
        "quantplan",
        "compressed-tensors",
        "onnx",
        "mlx decoded",
        pytest.param("mlx run", marks=needs_mlx),
        "gguf decoded",
        pytest.param("gguf run", marks=needs_binding),
    ]
)
def checked(request, tmp_path, monkeypatch):
    """Quantizes the same model at each call, and harms the part that is named."""
    format, _, way = request.param.partition(" ")
    if way == "decoded":
        monkeypatch.setattr("quant.writers.gguf.check.installed_version", lambda: None)
        monkeypatch.setattr("quant.writers.mlx.runtime.is_installed", lambda: False)
    model, batches, writer = model_for(format), data_for(format), FILE_FORMATS[format].writer
    write, harm = writer.write, {"onnx": harm_onnx, "gguf": harm_gguf}.get(format, harm_safetensors)

    def run(part=None, change=scrambled):
        def write_and_harm(self, quantized, path):
            notes = write(self, quantized, path)
            if part:
                harm(path, part, change)
            return notes

        monkeypatch.setattr(writer, "write", write_and_harm)
        outcome = written_as(format, model, batches, tmp_path, recipe=RECIPES.get(format))
        assert outcome.checked_by.startswith("running" if format == "onnx" or way == "run" else "decoding")
        assert outcome.checked_by in str(outcome)
        return outcome

    return run


def test_a_harmed_code_or_norm_shows_and_the_earlier_result_stays(checked):
    sound = checked()
    assert sound.evaluation.verdict == "kept"
    weights = sound.path if sound.path.is_file() else next(sound.path.glob("*.safetensors"))
    before = weights.read_bytes()

    broken = checked("norm", lambda values: values.fill(np.nan))
    assert broken.evaluation.verdict == "collapsed"
    assert broken.path != sound.path and broken.path.exists()
    assert weights.read_bytes() == before
    assert checked("norm").evaluation.damage > 3 * sound.evaluation.damage
    assert checked("code").evaluation.damage > 1.5 * sound.evaluation.damage


def kl_of(logits, expected):
    return float((expected.softmax(-1) * (expected.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean())


@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "gpt2", "neox", "qwen3_moe"])
@pytest.mark.parametrize("way", ["decoded", pytest.param("run", marks=needs_binding)])
def test_a_gguf_file_s_kl_is_what_llama_cpp_s_own_program_finds(tmp_path, monkeypatch, family, way):
    if way == "decoded":
        monkeypatch.setattr("quant.writers.gguf.check.installed_version", lambda: None)
    model, _ = llama_cpp.build(family)
    base = llama_cpp.write_base(tmp_path / "base.gguf", model, family)
    tokens, _ = llama_cpp.logits_of(base)
    recipe = {"extends": "gguf", "weights": {"rounding": "nearest"}}
    outcome = quant.quantize(model, [{"input_ids": tokens}], tmp_path / "out.gguf", recipe, base=base)
    with torch.no_grad():
        expected = kl_of(llama_cpp.logits_of(outcome.path)[1], model(tokens).logits[0])
    assert outcome.evaluation.damage == pytest.approx(expected, rel=0.15)
    assert not [warning for warning in outcome.warnings if "could not find" in warning]


@pytest.mark.parametrize(("family", "name"), [("llama", "blk.1.ffn_norm.weight"), ("gpt2", "blk.0.attn_qkv.bias")])
def test_a_base_with_another_norm_or_bias_is_refused(tmp_path, family, name):
    model, _ = llama_cpp.build(family)
    tensors = llama_cpp.tensors_of(model, family)
    base = llama_cpp.write_base(tmp_path / "base.gguf", model, family, tensors=tensors | {name: tensors[name] + 0.1})
    with pytest.raises(quant.QuantplanError, match=f"norms or biases differ in {name}"):
        quant.quantize(model, windows(), tmp_path / "out.gguf", base=base)


def test_logits_that_are_nan_in_both_models_agree_on_nothing(tmp_path):
    model = language_model()
    model.model.norm.weight.data.fill_(math.nan)
    result = quant.evaluate(model, model, windows(2))
    assert (result.verdict, result.figures["agreement"]) == ("collapsed", 0)


@needs_binding
def test_a_base_with_other_settings_collapses_and_is_blamed(tmp_path):
    model, other = language_model(), language_model()
    other.config.rms_norm_eps = 1.0
    base = llama_cpp.write_base(tmp_path / "base.gguf", other, "llama", tensors=llama_cpp.tensors_of(model, "llama"))
    outcome = quant.quantize(model, windows(), tmp_path / "out.gguf", base=base)
    assert outcome.has_collapsed and "Leave out any --base" in str(outcome)


@needs_binding
def test_a_head_whose_input_has_outliers_collapses_on_llama_cpp_and_the_cure_works(tmp_path):
    model, batches = language_model(), windows()
    model.model.norm.weight.data[::32] *= 1000
    model.lm_head.weight.data[:, ::32] = 0
    outcome = written_as("gguf", model, batches, tmp_path)
    assert outcome.has_collapsed and "{role: last, action: skip}" in str(outcome)
    recipe = {"extends": "gguf", "rules": [{"role": "last", "action": "skip"}]}
    assert written_as("gguf", model, batches, tmp_path, recipe=recipe).evaluation.verdict == "kept"
