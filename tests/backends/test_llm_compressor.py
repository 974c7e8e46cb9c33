"""The real llm-compressor runs our exports, and agrees with our replay. See `make test-toolkits`."""

import json
import re

import pytest
import torch
import yaml

from quant import export_plan
from quant.backends.toolkits.llm_compressor.presets import PRESETS
from quant.targets.vllm.schemes import GroupScheme, Numbers
from tests import zoo
from tests.backends.cases import FAMILIES, build, compressor, findings, plan_for, planned, predicted, relative_error

llmcompressor = pytest.importorskip("llmcompressor")

GROUPS = {"extends": "w4a16", "weights": {"group_size": 16}}


@pytest.fixture(autouse=True)
def unpinned(monkeypatch):
    """Its AWQ pins memory for a GPU, even where there is none."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def run(name, text, folder):
    """The quantized model, and how far smoothing alone moved its output."""
    from compressed_tensors.quantization import disable_quantization
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model, example = build(name)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
        before = model(**example).logits
    model.save_pretrained(folder)
    model = type(model).from_pretrained(folder)
    (folder / "recipe.yaml").write_text(text)
    batches = [{key: value[0] for key, value in zoo.tokens(16).items()} for _ in range(4)]
    llmcompressor.oneshot(
        model=model,
        processor=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())),
        recipe=str(folder / "recipe.yaml"),
        dataset=torch.utils.data.DataLoader(batches),
    )
    model.apply(disable_quantization)
    with torch.no_grad():
        return model, relative_error(model(**example).logits, before)


def schemes_in(model):
    schemes = {name: getattr(module, "quantization_scheme", None) for name, module in model.named_modules()}
    return {name: scheme for name, scheme in schemes.items() if scheme}


def as_planned(name):
    """An expert's Linear goes by the name of the stack that it was split from."""
    block, _, rest = name.partition(".experts.")
    return f"{block}.experts.{'down_proj' if rest.endswith('down_proj') else 'gate_up_proj'}" if rest else name


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("dense", "int8"),
        ("dense", "fp8"),
        ("dense", GROUPS),
        ("tied", "w8a8"),
        ("idle", "w8a8"),
        ("gemma2", "w8a8"),
        ("gemma2", GROUPS),
        ("nemotron", "w8a8"),
        ("mixed", "w8a8"),
        ("mixed", GROUPS),
        ("dense", {**GROUPS, "weights": {"group_size": 16, "asymmetric": True}}),
        ("dense", {"weights": {"format": "nvfp4"}, "activations": "none"}),
        ("dense", {"weights": {"format": "mxfp4"}, "activations": "none"}),
        *((family, "w8a8") for family in FAMILIES),
    ],
)
def test_quantizes_the_plans_layers_and_smoothing_keeps_the_output(name, recipe, tmp_path):
    plan = plan_for(name, recipe)
    text = export_plan(plan, "llm-compressor").text
    assert "mappings" in text or name == "nemotron"
    model, moved = run(name, text, tmp_path)
    schemes = schemes_in(model)
    assert set(map(as_planned, schemes)) == planned(plan)
    assert schemes.keys() == predicted(name, yaml.safe_load(text))
    for module, scheme in schemes.items():
        layer = plan.layers[as_planned(module)]
        assert (scheme.weights.num_bits, scheme.weights.group_size) == (layer.weight.bits, layer.weight.group_size)
        assert scheme.weights.symmetric != layer.weight.asymmetric
        assert (scheme.weights.type == "int") == (layer.weight.format == "int")
        assert bool(scheme.input_activations) == bool(layer.input)
    assert moved < 1e-4


def test_mixes_roundings_widths_and_an_embedding(tmp_path):
    rules = [
        {"match": "*.mlp.*", "weights": {"bits": 4, "rounding": "gptq"}},
        {"role": "embedding", "action": "quantize"},
    ]
    plan = plan_for("dense", {"extends": "w8a8", "rules": rules})
    model, _ = run("dense", export_plan(plan, "llm-compressor").text, tmp_path)
    bits = {name: scheme.weights.num_bits for name, scheme in schemes_in(model).items()}
    assert bits == {name: plan.layers[name].weight.bits for name in planned(plan)}


def test_passes_over_conv1d(tmp_path):
    export = export_plan(plan_for("gpt2", "w8a8"), "llm-compressor")
    assert not schemes_in(run("gpt2", export.text, tmp_path)[0])
    assert sum(gap.in_float for gap in export.gaps) == 8


@pytest.mark.parametrize("name", ["mixed", "experts", "GPTNeoX"])
def test_a_saved_checkpoint_passes_check_and_its_targets_take_its_tensors(name, tmp_path):
    from safetensors.torch import load_file

    model, _ = run(name, export_plan(plan_for(name, "vllm-w8a8"), "llm-compressor").text, tmp_path)
    folder = tmp_path / "saved"
    model.save_pretrained(folder)
    assert findings(name, folder / "config.json") == findings(name, folder / "recipe.yaml") == []
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    targets = [target.removeprefix("re:") for group in groups for target in group["targets"]]
    scaled = [key.removesuffix(".weight_scale") for key in load_file(folder / "model.safetensors") if "_scale" in key]
    assert scaled and all(any(re.fullmatch(target, module) for target in targets) for module in scaled)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixed", {"ignore": ["re:.*mlp.gate", "model.layers.0.self_attn"]}),
        ("deep", {"ignore": ["re:model.layers.1.*", "q_proj"]}),
        ("dense", {"scheme": {"FP8_DYNAMIC": ["re:.*proj"], "W8A8": ["Linear", "model.layers.0.mlp.up_proj"]}}),
    ],
)
def test_replay_agrees(name, settings, tmp_path):
    recipe = compressor(**settings)
    assert predicted(name, recipe) == schemes_in(run(name, yaml.dump(recipe), tmp_path)[0]).keys()


@pytest.mark.parametrize(
    ("name", "consumers"),
    [
        ("dense", None),
        ("gemma2", None),
        ("dense", ["re:.*gate_proj"]),
        ("experts", ["re:.*gate_proj", "re:.*up_proj"]),
        ("experts", ["re:.*gate_proj", "re:.*up_proj", "re:.*gate$"]),
        ("nemotron", ["re:.*up_proj"]),
    ],
)
def test_a_mapping_is_flagged_just_if_it_changes_the_output(name, consumers, tmp_path):
    settings = {"mappings": [[consumers, "re:.*post_attention_layernorm"]]} if consumers else {}
    recipe = compressor({"SmoothQuantModifier": settings})
    _, moved = run(name, yaml.dump(recipe, sort_keys=False), tmp_path)
    assert [finding.kind for finding in findings(name, recipe)] == ["smoothing"] * (moved > 1e-4)


def its_own_mappings():
    from llmcompressor.modifiers.transform.awq.mappings import AWQ_MAPPING_REGISTRY
    from llmcompressor.modifiers.transform.smoothquant.utils import MAPPINGS_REGISTRY

    for family in FAMILIES:
        if rows := MAPPINGS_REGISTRY.get(f"{family}ForCausalLM"):
            yield family, "SmoothQuantModifier", [list(row) for row in rows]
        if rows := AWQ_MAPPING_REGISTRY.get(f"{family}ForCausalLM"):
            yield (
                family,
                "AWQModifier",
                [{"smooth_layer": r.smooth_layer, "balance_layers": r.balance_layers} for r in rows],
            )


@pytest.mark.parametrize(("family", "smoother", "mappings"), list(its_own_mappings()))
def test_a_row_of_its_own_tables_is_flagged_just_if_it_goes_wrong(family, smoother, mappings, tmp_path):
    groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16}}}
    recipe = compressor({smoother: {"mappings": mappings}}, config_groups=groups)
    try:
        goes_wrong = run(family, yaml.dump(recipe, sort_keys=False), tmp_path)[1] > 1e-4
    except (ValueError, AttributeError):  # it cannot resolve the mapping, or the producer has no weight
        goes_wrong = True
    assert bool(findings(family, recipe)) == goes_wrong


def test_the_known_schemes_are_the_toolkits():
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    assert PRESETS.keys() == PRESET_SCHEMES.keys()
    for name, theirs in PRESET_SCHEMES.items():
        both = (theirs.get("weights"), theirs.get("input_activations"))
        assert str(PRESETS[name]) == str(GroupScheme(*(each and Numbers(**each.model_dump()) for each in both)))
