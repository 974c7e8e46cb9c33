import copy
import os

import pytest
import torch

import quant
from quant import QuantplanError
from quant.sources.models.loading import source_of
from quant.writers.gguf import GgufWriter
from quant.writers.writer import FloatModel
from tests import llama_cpp
from tests.llama_cpp import FAMILIES, gguf, needs_llama_cpp, read, tensors_of, write_base

# Every type: K-quants go to the layers that are 256 wide.
MIXED = [
    {"match": "*.0.*", "kind": "linear", "weights": {"format": "q5_1"}},
    {"match": "re:.*\\.0\\..*(down_proj|mlp.c_proj|4h_to_h)", "weights": {"format": "q3_k"}},
    {"match": "re:.*\\.1\\..*(down_proj|mlp.c_proj|4h_to_h)", "weights": {"format": "iq4_xs"}},
    {"match": "re:.*\\.1\\..*(o_proj|attn.c_proj|attention.dense)", "weights": {"format": "mxfp4"}},
]
NEAREST = {"extends": "gguf", "weights": {"rounding": "nearest"}}


@pytest.fixture
def llama(tmp_path):
    model, example = llama_cpp.build("llama")
    return model, example, write_base(tmp_path / "base.gguf", model, "llama")


def written(model, example, base, recipe=NEAREST, batches=None):
    output = base.with_name("model.gguf")
    return quant.quantize(model, batches, output, recipe, example=example, base=base, check=False, cache=False)


def writer_for(model, base):
    return GgufWriter(
        base.with_name("model.gguf"), FloatModel(model, model.state_dict().__getitem__, source_of(model, ())), base
    )


def simulated(model, plan, example, batches):
    """The float model with the weights that our own format holds after the same calibration."""
    folder = "checkpoint"
    quant.quantize(model, batches, folder, plan=plan, example=example, check=False, cache=False)
    return quant.load(folder, copy.deepcopy(model), example)


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_prepared_model_s_logits(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    model, example = llama_cpp.build(family)
    base = write_base(tmp_path / "base.gguf", model, family)
    batches = [{"input_ids": torch.randint(256, (4, 64))}]
    outcome = written(model, example, base, {"extends": "gguf", "rules": MIXED}, batches)
    assert outcome.size == outcome.path.stat().st_size == writer_for(model, base).size(outcome.plan)
    assert not [warning for warning in outcome.warnings if "tensor" in warning]

    tokens, theirs = llama_cpp.logits_of(outcome.path)
    with torch.no_grad():
        ours, in_float = (each(tokens).logits[0] for each in (simulated(model, outcome.plan, example, batches), model))
    # llama.cpp rounds each layer's input to 8 bits, which can send a token to another expert.
    assert (theirs - ours).norm(dim=1).median() < 0.15 * (in_float - ours).norm(dim=1).median()


@pytest.mark.parametrize(
    ("family", "stored", "converted"),
    [
        ("llama", torch.bfloat16, torch.float16),
        ("gpt2", torch.float32, torch.bfloat16),
        ("neox", torch.float16, torch.float32),
        ("mixtral", torch.float32, torch.float16),
    ],
    ids=str,
)
def test_every_row_lands_where_the_converter_put_it(tmp_path, family, stored, converted):
    model, example = llama_cpp.build(family)
    base = write_base(tmp_path / "base.gguf", model.to(stored), family, converted)
    outcome, before = written(model, example, base, NEAREST | {"weights": {"format": "q8_0"}}, [example]), read(base)
    for name, (kind, values) in read(outcome.path).items():
        stays = values.dim() == 1 or "gate_inp" in name or "position" in name
        assert kind == ("F32" if stays else "Q6_K" if values.shape[-1] == 256 and "output" in name else "Q8_0")
        torch.testing.assert_close(values, before[name][1], atol=0 if stays else 0.02, rtol=0)
    fields = [gguf.GGUFReader(path).fields for path in (base, outcome.path)]
    assert all(field.contents() == fields[1][key].contents() for key, field in fields[0].items() if key[:4] != "GGUF")
    assert fields[1]["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0


def test_twin_layers_and_rows_of_zeros_keep_their_own_types(tmp_path):
    model, example = llama_cpp.build("llama", num_hidden_layers=11)
    with torch.no_grad():
        for parameter in model.model.layers[0].parameters():
            parameter[:3] = 0
    for block in model.model.layers:
        block.load_state_dict(model.model.layers[0].state_dict())
    tensors = dict(sorted(tensors_of(model, "llama").items()))  # block 10 comes before block 2
    base = write_base(tmp_path / "base.gguf", model, "llama", tensors=tensors)
    outcome = written(
        model, example, base, NEAREST | {"rules": [{"match": "*.2.*k_proj", "weights": {"format": "q5_0"}}]}
    )
    assert [name for name, (kind, _) in read(outcome.path).items() if kind == "Q5_0"] == ["blk.2.attn_k.weight"]
    assert not outcome.warnings


def test_tensors_that_the_converter_changed_are_named_and_safe(llama):
    model, example, base = llama
    tensors = tensors_of(model, "llama")
    tensors["blk.0.ffn_up.weight"] = tensors["blk.0.ffn_up.weight"] * 3
    tensors["blk.1.ffn_down.weight"] = tensors["blk.1.ffn_down.weight"].T.contiguous()
    tensors["token_embd.weight"] = torch.cat([tensors["token_embd.weight"], torch.zeros(8, 64)])
    tensors["output.weight"] = tensors["token_embd.weight"]
    tensors["blk.0.ssm_a"] = -torch.rand(8, 32)
    outcome = written(model, example, write_base(base, model, "llama", tensors=tensors))
    found, told = read(outcome.path), "\n".join(outcome.warnings)
    for name in ("blk.0.ffn_up.weight", "blk.1.ffn_down.weight", "token_embd.weight", "output.weight", "blk.0.ssm_a"):
        assert found[name][0] == ("F16" if name.endswith("ssm_a") else "Q8_0")
        torch.testing.assert_close(found[name][1], tensors[name], atol=0.01, rtol=0)
        assert name in told
    assert "settings are not used: model.layers.0.mlp.up_proj." in told
    assert outcome.size == writer_for(model, base).size(outcome.plan)


def test_layers_that_the_base_fuses_get_the_most_precise_type(llama):
    model, example, base = llama
    tensors = tensors_of(model, "llama")
    tensors["blk.0.attn_qkv.weight"] = fused = torch.cat([tensors.pop(f"blk.0.attn_{each}.weight") for each in "qkv"])
    recipe = NEAREST | {"rules": [{"match": "*.0.*v_proj", "weights": {"format": "q8_0"}}]}
    outcome = written(model, example, write_base(base, model, "llama", tensors=tensors), recipe)
    torch.testing.assert_close(read(outcome.path)["blk.0.attn_qkv.weight"][1], fused, atol=0.002, rtol=0)
    assert outcome.warnings[0].endswith("most precise of them: blk.0.attn_qkv.weight.")


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_that_calibration_never_reached_are_written_and_named(tmp_path, implementation):
    model, example = llama_cpp.build("mixtral", num_hidden_layers=1, experts_implementation=implementation)
    base = write_base(tmp_path / "base.gguf", model, "mixtral")
    outcome = written(model, example, base, "gguf", [{"input_ids": torch.tensor([[7]])}])
    ours, theirs = (read(path)["blk.0.ffn_up_exps.weight"][1] for path in (outcome.path, base))
    assert ((ours - theirs).norm(dim=(1, 2)) < 0.1 * theirs.norm(dim=(1, 2))).all()
    (scores,) = model(torch.tensor([[7]]), output_router_logits=True).router_logits
    idle = sorted(scores[0].argsort()[:2].tolist())
    assert f"never reached these experts: model.layers.0.mlp.experts {idle}." in outcome.warnings[0]


@pytest.mark.parametrize("changed", ["everything", "one layer", "a few tokens"])
def test_the_base_of_another_model_or_fine_tune_is_refused(llama, changed):
    model, _, base = llama
    weights = {
        "everything": list(model.parameters()),
        "one layer": [model.model.layers[1].self_attn.q_proj.weight],
        "a few tokens": [model.lm_head.weight[:2]],
    }
    for weight in weights[changed]:
        weight.detach().add_(torch.randn_like(weight), alpha=0.002)
    with pytest.raises(QuantplanError, match="another model or fine-tune"):
        writer_for(model, base)


def test_a_quantized_base_is_refused(llama):
    model, example, base = llama
    os.replace(written(model, example, base).path, base)
    with pytest.raises(QuantplanError, match=r"already quantized: token_embd\.weight is Q8_0"):
        writer_for(model, base)


def test_a_damaged_base_is_refused(llama):
    model, _, base = llama
    whole = base.read_bytes()
    count_at = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    middle = len(whole) // 2 // 2 * 2
    for damaged in (
        *(whole[:length] for length in (0, 3, 10, 30, 2000, len(whole) // 2, len(whole) - 40)),
        whole[:count_at] + b"\x7f" * 8 + whole[count_at + 8 :],
        whole[:middle] + bytes(64) + whole[middle + 64 :],
        whole[:-64] + b"\xff" * 64,
        b"version https://git-lfs.github.com/spec/v1\n",
    ):
        base.write_bytes(damaged)
        with pytest.raises(QuantplanError, match=r"damaged|not a GGUF file"):
            writer_for(model, base)


def test_what_cannot_be_written_is_refused_and_nothing_is_lost(llama):
    model, example, base = llama
    before = base.read_bytes()
    untied = quant.make_plan(model, example, "gguf", "eager")
    untied.layers["lm_head"].action = "skip"
    for settings, message in (
        ({"base": None}, "convert_hf_to_gguf.py"),
        ({"base": base.with_name("absent.gguf")}, "Cannot read the base"),
        ({"output": base}, "the base itself"),
        ({"recipe": "w4a16"}, "no type for int"),
        ({"plan": untied}, "in one tensor"),
    ):
        with pytest.raises(QuantplanError, match=message):
            quant.quantize(
                model, None, **{"output": base.with_name("m.gguf"), "base": base, **settings}, example=example
            )
    assert os.listdir(base.parent) == [base.name] and base.read_bytes() == before


def test_a_size_is_met_to_the_byte_and_the_head_is_tuned_too(llama):
    model, example, base = llama
    default = writer_for(model, base).size(quant.make_plan(model, example, "gguf", "eager"))
    batches, goal = [{"input_ids": torch.randint(256, (1, 32))} for _ in range(6)], default - 7000
    outcome = quant.quantize(model, batches, base.with_name("model.gguf"), base=base, size=goal, cache=False)
    assert goal - 1000 < outcome.path.stat().st_size <= goal
    assert read(outcome.path)["token_embd.weight"][0] != "Q8_0"
