"""FP8 in blocks, 4-bit inputs and an FP8 KV cache, held to compressed-tensors' own code."""

import json

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import quant
from quant import QuantplanError
from quant.rounding.rounded import QuantizedModel
from quant.writers.compressed_tensors import CompressedTensorsWriter
from tests import zoo
from tests.backends.cases import relative_error
from tests.marks import needs_current_loader
from tests.writers.served import IN_BLOCKS, RECIPES, build, load, logits, prepare, write, writer_for

pytestmark = needs_current_loader


def config_in(folder):
    from compressed_tensors.quantization import QuantizationConfig

    return QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])


def essence(arguments):
    keys = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "scale_dtype"}
    return arguments.model_dump(include=keys)


@pytest.mark.parametrize(
    ("recipe", "preset"), [("fp8-block", "FP8_BLOCK"), ("nvfp4-w4a4", "NVFP4"), ("mxfp4", "MXFP4")]
)
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_the_config_is_the_preset_and_its_own_code_decodes_our_values(family, recipe, preset, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    model, example = build(family, torch.bfloat16, **IN_BLOCKS)
    prepared, _, _ = write(model, example, RECIPES[recipe] | {"target": "vllm-only"}, tmp_path)
    *_, scheme = config_in(tmp_path).config_groups.values()
    wanted = preset_name_to_scheme(preset, ["Linear"])
    assert essence(scheme.weights) == essence(wanted.weights)
    assert essence(scheme.input_activations) == essence(wanted.input_activations)

    layer, module = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.up_proj."
    if family == "Mixtral":
        layer, module = "model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.block_sparse_moe.experts.3.w3."
    saved = load_file(tmp_path / "model.safetensors")
    parts = {name.removeprefix(module): tensor for name, tensor in saved.items() if name.startswith(module)}
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
    ours = QuantizedModel.of(prepared).only_weight(layer).dequantize(torch.bfloat16).flatten(0, -2)
    assert torch.equal(theirs, ours[-len(theirs) :])


def test_a_last_block_may_be_short(tmp_path):
    model, example = build("Llama", hidden_size=192, intermediate_size=256)
    prepared, plan, _ = write(model, example, RECIPES["fp8-block"], tmp_path)
    assert [name for name, layer in plan.layers.items() if layer.weight and layer.weight.granularity == "block"] == [
        f"model.layers.{block}.mlp.down_proj" for block in (0, 1)
    ]
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.down_proj.weight_scale"].shape == (2, 2)
    assert relative_error(logits(load(model, tmp_path), example), logits(prepared, example)) < 1e-5


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_cache_s_scales_cover_the_keys_and_values_that_the_model_keeps(attention, tmp_path):
    model, example = build("Qwen3")
    model.set_attn_implementation(attention)
    write(model, example, RECIPES["kv"], tmp_path)
    saved, cache = load_file(tmp_path / "model.safetensors"), model(**example, use_cache=True).past_key_values
    for block, layer in enumerate(cache.layers):
        for name, kept in (("k_scale", layer.keys), ("v_scale", layer.values)):
            assert 224 <= kept.abs().max() / saved[f"model.layers.{block}.self_attn.{name}"] <= 448
    assert essence(config_in(tmp_path).kv_cache_scheme).items() >= {"num_bits": 8, "type": "float"}.items()


def test_generation_with_the_cache_is_what_transformers_generates(tmp_path):
    model, example = build("Llama")
    prepared, _, _ = write(model, example, RECIPES["kv"], tmp_path)
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(**example, **settings).logits[-1] for each in (prepared, load(model, tmp_path)))
    assert relative_error(theirs, ours) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "part"), [("kv", "k_scale"), ("kv", "v_scale"), ("nvfp4-w4a4", "input_global_scale")]
)
def test_the_check_reads_these_scales_from_the_folder(recipe, part, tmp_path, monkeypatch):
    model, batches, usual = (
        build("Llama", initializer_range=0.1)[0],
        [zoo.tokens(16) for _ in range(4)],
        CompressedTensorsWriter.write,
    )

    def write_and_harm(self, quantized, path):
        notes, saved = usual(self, quantized, path), load_file(path / "model.safetensors")
        harmed = {
            name: tensor * (1e-3 if part != "input_global_scale" else 1e3)
            for name, tensor in saved.items()
            if name.endswith(part)
        }
        save_file({name: each.clone() for name, each in (saved | harmed).items()}, path / "model.safetensors")
        return notes

    sound = quant.quantize(model, batches, tmp_path / "sound", RECIPES[recipe], cache=False)
    monkeypatch.setattr(CompressedTensorsWriter, "write", write_and_harm)
    harmed = quant.quantize(model, batches, tmp_path / "harmed", RECIPES[recipe], cache=False)
    assert harmed.evaluation.damage > 2 * sound.evaluation.damage


@pytest.mark.parametrize("recipe", ["vllm-nvfp4-w4a4", "vllm-fp8-block"])
def test_a_tuned_folder_keeps_the_scheme_and_the_cache(recipe, tmp_path):
    model, batches = build("Llama", torch.bfloat16, **IN_BLOCKS)[0], [zoo.tokens(16) for _ in range(8)]
    size = 0.75 * sum(each.nbytes for each in model.parameters())
    outcome = quant.quantize(model, batches, tmp_path, {"extends": recipe, "kv_cache": "fp8"}, size=size, cache=False)
    assert 0.9 * size < outcome.size <= size and outcome.format == "compressed-tensors"
    assert {layer.input.format for layer in outcome.plan.layers.values() if layer.quantized} == {recipe.split("-")[1]}
    assert config_in(tmp_path).kv_cache_scheme and logits(load(model, tmp_path), batches[0]).isfinite().all()


def test_a_folder_that_transformers_would_misread_is_written_only_when_asked_for(tmp_path):
    model, example = build("Mixtral", torch.bfloat16)
    plan = quant.make_plan(model, example, RECIPES["nvfp4-w4a4"] | {"target": "vllm-only"}, "eager")
    for target in ("any", "vllm"):
        with pytest.raises(QuantplanError, match=r"wrong results.*global scale.*target: vllm-only"):
            writer_for(model, tmp_path).check(plan.model_copy(update={"target": target}))
    outcome = quant.quantize(model, [example], tmp_path, plan=plan, cache=False)
    assert any("Do not load this folder in transformers" in each for each in outcome.warnings)
    assert "from_pretrained" not in (tmp_path / "README.md").read_text()


def test_a_cache_is_refused_for_an_encoder_and_for_a_part_of_the_blocks(tmp_path):
    model, example = zoo.language("BertForMaskedLM")
    with pytest.raises(QuantplanError, match="a decoder alone"):
        writer_for(model, tmp_path).check(quant.make_plan(model, example, RECIPES["kv"], "eager"))
    model, example = build("Llama")
    plan = quant.make_plan(model, example, RECIPES["kv"], "eager")
    next(iter(plan.matmuls.values())).action = "skip"
    with pytest.raises(QuantplanError, match=r"none for model\.layers\.0\.self_attn\.k_scale"):
        writer_for(model, tmp_path).check(plan)


@pytest.mark.parametrize("recipe", ["fp8", "fp8-block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_too_transformers_gives_the_prepared_models_logits(recipe, dtype, tmp_path):
    model, example = build("Llama", dtype, **IN_BLOCKS)
    model.model.layers[0].self_attn.v_proj.weight.data.zero_()  # so that a scale would be zero in float16
    settings = {"extends": f"vllm-{recipe}", "weights": {"rounding": "nearest"}, "kv_cache": "fp8"}
    prepared, _, _ = write(model, example, settings, tmp_path)
    assert relative_error(logits(load(model, tmp_path), example), logits(prepared, example)) < 1e-5


@pytest.mark.parametrize("recipe", ["vllm-fp8-block", "vllm-nvfp4-w4a4", "vllm-mxfp4", "mlx"])
def test_a_trained_model_is_saved_as_it_is(recipe, tmp_path):
    model, example = build("Llama", **IN_BLOCKS)
    prepared = prepare(model, quant.make_plan(model, example, {"extends": recipe, "kv_cache": "fp8"}, "eager"), example)
    before, optimizer = logits(prepared, example), torch.optim.Adam(prepared.parameters(), 1e-3)
    prepared(**example, labels=example["input_ids"]).loss.backward()
    optimizer.step()
    quant.save(prepared, tmp_path / "saved")
    trained = logits(prepared, example)
    assert torch.equal(logits(quant.load(tmp_path / "saved", model, example), example), trained)
    assert relative_error(trained, before) > 0.01


def test_tuning_keeps_fused_layers_alike_where_a_router_reads_their_input(tmp_path):
    model, batches = build("Qwen2Moe")[0], [zoo.tokens(16) for _ in range(6)]
    whole = sum(each.nbytes for each in model.parameters())
    for share in np.linspace(0.5, 0.95, 6):
        plan = quant.tune(model, batches, "vllm-fp8", size=share * whole, cache=tmp_path)
        assert not any("runs these layers as one" in each for each in plan.warnings)


@pytest.mark.parametrize("recipe", ["vllm-fp8-block", "vllm-nvfp4-w4a4", "vllm-mxfp4"])
def test_llm_compressor_gets_the_scheme_and_the_cache_and_other_toolkits_tell_what_they_lack(recipe):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    plan = quant.make_plan(*build("Llama", **IN_BLOCKS), {"extends": recipe, "kv_cache": "fp8"}, "eager")
    export = quant.export_plan(plan, "llm-compressor")
    modifier = yaml.safe_load(export.text)["quant_stage"]["quant_modifiers"]["GPTQModifier"]
    assert not export.gaps and not any("Products" in note for note in export.notes)
    assert QuantizationArgs(**modifier["kv_cache_scheme"]).type == "float"
    assert all(QuantizationScheme(**group).input_activations.group_size for group in modifier["config_groups"].values())
    for toolkit in ("torchao", "fms-mo"):
        export = quant.export_plan(plan, toolkit)
        assert len(export.gaps) == plan.totals.quantized and any("Products" in note for note in export.notes)
