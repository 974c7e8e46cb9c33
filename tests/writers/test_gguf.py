import copy
import os
from math import inf

import pytest
import torch

import quant
from quant import QuantplanError
from quant.rounding.rounded import QuantizedModel
from quant.sources.models.loading import source_of
from quant.targets.llama_cpp import LlamaCpp
from quant.writers.gguf import GgufWriter
from quant.writers.writer import FloatModel
from tests import llama_cpp
from tests.llama_cpp import FAMILIES, gguf, needs_llama_cpp, read, tensors_of, write_base
from tests.pipeline.formats import language_model, windows, written_as
from tests.sources.support import with_tokenizer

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
    tensors["blk.0.ffn_up.weight"] = tensors["blk.0.ffn_up.weight"] * torch.linspace(1, 2, 64)
    tensors["blk.1.ffn_down.weight"] = tensors["blk.1.ffn_down.weight"].T.contiguous()
    tensors["token_embd.weight"] = torch.cat([tensors["token_embd.weight"], torch.zeros(8, 64)])
    tensors["output.weight"] = tensors["token_embd.weight"]
    outcome = written(model, example, write_base(base, model, "llama", tensors=tensors))
    found, told = read(outcome.path), "\n".join(outcome.warnings)
    for name in ("blk.0.ffn_up.weight", "blk.1.ffn_down.weight", "token_embd.weight", "output.weight"):
        assert found[name][0] == "Q8_0" and name in told
        torch.testing.assert_close(found[name][1], tensors[name], atol=0.01, rtol=0)
    assert "settings are not used: model.layers.0.mlp.up_proj." in told
    assert outcome.size == writer_for(model, base).size(outcome.plan)


@pytest.mark.parametrize("run", [1, 16, 128])
@pytest.mark.parametrize("type_name", ["q4_k", "q5_1", "iq4_xs"])
def test_scaled_rows_and_reordered_columns_get_the_prepared_model_s_codes(tmp_path, monkeypatch, type_name, run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quant.writers.gguf.check.installed_version", lambda: None)
    model, example = llama_cpp.build("llama", intermediate_size=512)
    columns = (torch.randperm(512 // run)[:, None] * run + torch.arange(run)).flatten()
    factors = torch.tensor([0.39, 0.5, 5.66, 1]).repeat_interleave(16)[:, None]
    tensors, name = tensors_of(model, "llama"), "blk.0.ffn_down.weight"
    base = write_base(
        tmp_path / "base.gguf", model, "llama", tensors=tensors | {name: tensors[name][:, columns] * factors}
    )
    batches, recipe = (
        [{"input_ids": torch.randint(256, (4, 64))}],
        {"extends": "gguf", "weights": {"format": type_name}},
    )
    outcome = quant.quantize(model, batches, "model.gguf", recipe, base=base, cache=False)
    kind, values = read(outcome.path)[name]
    assert (kind, outcome.warnings) == (type_name.upper(), [])

    prepared = simulated(model, quant.load_plan("model.plan.yaml"), example, batches)
    ours = QuantizedModel.of(prepared).only_weight("model.layers.0.mlp.down_proj").dequantize()
    assert (values / factors - ours[:, columns]).norm() < 0.05 * (ours - tensors[name]).norm() < 0.006 * ours.norm()
    assert outcome.evaluation.damage == pytest.approx(quant.evaluate(prepared, model, batches).damage, rel=0.02)


def test_rows_that_are_scaled_too_far_down_for_their_scales_are_rounded_anew(llama):
    model, example, base = llama
    tensors, name = tensors_of(model, "llama"), "blk.0.ffn_down.weight"
    write_base(base, model, "llama", tensors=tensors | {name: tensors[name] * 0.004})
    outcome = written(model, example, base, NEAREST | {"weights": {"format": "q6_k"}}, [example])
    assert (read(outcome.path)[name][1] / 0.004 - tensors[name]).norm() < 0.04 * tensors[name].norm()
    assert outcome.warnings == [
        f"These tensors cannot take all of our codes as they are, so plain rounding fills them in: {name}."
    ]


def test_a_base_from_weights_that_the_model_rounds_as_it_loads_is_its_own(llama):
    model, example, base = llama
    outcome = written(model.bfloat16(), example, base)
    assert not outcome.warnings and read(outcome.path)["blk.0.ffn_down.weight"][0] == "Q4_K"


@pytest.mark.parametrize(("planned", "expected"), [("q5_0", ("Q5_0", "Q5_K")), ("q8_0", ("Q8_0", "Q8_0"))])
def test_a_draft_block_is_kept_at_a_type_like_the_others(llama, planned, expected):
    model, example, base = llama
    tensors = tensors_of(model, "llama")
    draft = {
        name.replace(".1.", ".2."): 0.08 * torch.randn_like(each) for name, each in tensors.items() if ".1." in name
    }
    write_base(base, model, "llama", tensors=tensors | draft, drafts=1)
    outcome = written(model, example, base, NEAREST | {"weights": {"format": planned}}, [example])
    found = read(outcome.path)
    assert (found["blk.2.attn_q.weight"][0], found["blk.2.ffn_down.weight"][0]) == expected
    assert all((found[name][1] - each).norm() < 0.05 * each.norm() for name, each in draft.items())
    assert not outcome.warnings and outcome.size == writer_for(model, base).size(outcome.plan)


def test_what_llama_cpp_never_quantizes_stays_so_and_the_plan_says_why(llama):
    model, example, base = llama
    tensors = {name.replace("0.ffn_up", "0.laurel_l"): each for name, each in tensors_of(model, "llama").items()}
    write_base(base, model, "llama", tensors=tensors)
    plan = quant.make_plan(model, example, NEAREST | {"rules": []})
    for options in ({"size": 110_000}, {"plan": plan}):
        outcome = quant.quantize(
            model, windows(6), base.with_name("model.gguf"), base=base, check=False, cache=False, **options
        )
        assert read(outcome.path)["blk.0.laurel_l.weight"][0] == "F16"
        assert (
            outcome.plan.layers["model.layers.0.mlp.up_proj"].why == "llama.cpp never quantizes blk.0.laurel_l.weight"
        )
    assert "cannot hold these layers as planned: model.layers.0.mlp.up_proj" in outcome.warnings[0]


def test_the_matrices_around_a_convolution_are_quantized(llama):
    model, example, base = llama
    tensors = {name.replace("ffn_up", "shortconv.in_proj"): each for name, each in tensors_of(model, "llama").items()}
    outcome = written(model, example, write_base(base, model, "llama", tensors=tensors))
    assert read(outcome.path)["blk.0.shortconv.in_proj.weight"][0] == "IQ4_NL"


def test_layers_that_the_base_fuses_get_one_type(llama):
    model, example, base = llama
    tensors = tensors_of(model, "llama")
    tensors["blk.0.attn_qkv.weight"] = fused = torch.cat([tensors.pop(f"blk.0.attn_{each}.weight") for each in "qkv"])
    recipe = NEAREST | {"rules": [{"match": "*.0.*v_proj", "weights": {"format": "q8_0"}}]}
    outcome = written(model, example, write_base(base, model, "llama", tensors=tensors), recipe, [example])
    torch.testing.assert_close(read(outcome.path)["blk.0.attn_qkv.weight"][1], fused, atol=0.002, rtol=0)
    assert outcome.plan.layers["model.layers.0.self_attn.q_proj"].weight.format == "q8_0" and not outcome.warnings

    tuned = quant.quantize(model, windows(6), outcome.path, base=base, size=95_000, check=False, cache=False)
    assert len({tuned.plan.layers[f"model.layers.0.self_attn.{each}_proj"].weight for each in "qkv"}) == 1
    assert 94_000 < tuned.size <= 95_000 and not tuned.warnings


@needs_llama_cpp
def test_a_file_over_the_limit_is_split_as_llama_cpp_reads_and_merges_it(llama, monkeypatch):
    model, example, base = llama
    whole = written(model, example, base, batches=[example])
    logits, tensors = llama_cpp.logits_of(whole.path)[1], read(whole.path)
    with monkeypatch.context() as patch:
        patch.setattr("quant.writers.gguf.container.MAX_FILE_BYTES", 40_000)
        split = quant.quantize(model, [example], whole.path, NEAREST, base=base)
        assert split.size <= writer_for(model, base).size(split.plan) < split.size + 1000
    assert [each.name for each in split.files] == [f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert max(each.stat().st_size for each in split.files) <= 40_000 and not whole.path.exists()
    assert split.evaluation.verdict == "kept" and llama_cpp.logits_of(split.path)[1].equal(logits)
    llama_cpp.run("llama-gguf-split", "--merge", split.path, merged := base.with_name("merged.gguf"))
    assert all(values.equal(tensors[name][1]) for name, (_, values) in read(merged).items())

    written(model, example, base, batches=[example])
    assert not list(base.parent.glob("model-*.gguf"))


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


def renumbered(order):
    def change(tensors):
        blocks = {
            f"blk.{new}.{name[6:]}": each
            for new, old in enumerate(order)
            for name, each in tensors.items()
            if name.startswith(f"blk.{old}.")
        }
        return {name: each for name, each in tensors.items() if "blk" not in name} | blocks

    return change


def without(ending):
    return lambda tensors: {name: each for name, each in tensors.items() if name != ending}


def swapped(one, other):
    return lambda tensors: tensors | {one: tensors[other], other: tensors[one]}


def with_a_new_block(tensors):
    return tensors | {
        name.replace(".1.", ".2."): torch.randn_like(each) for name, each in tensors.items() if ".1." in name
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renumbered([0]), "lacks the model's layers model.layers.1."),
        (renumbered([1, 0]), "another order"),
        (renumbered([0, 1, 1]), "another order"),
        (with_a_new_block, "layers that the model lacks, blk.2."),
        (without("output.weight"), "left out lm_head.weight, which is not tied"),
        (without("blk.0.ffn_norm.weight"), "norms or biases differ in model.layers.0.post_attention_layernorm"),
        (swapped("blk.0.ffn_norm.weight", "blk.1.ffn_norm.weight"), "norms or biases differ in blk.0.ffn_norm"),
        (swapped("blk.0.ffn_norm.weight", "blk.0.attn_norm.weight"), "have changed places"),
        (swapped("blk.1.ffn_up.weight", "blk.1.ffn_gate.weight"), "have changed places"),
        (
            without("blk.0.ffn_up.weight"),
            "left out model.layers.0.mlp.up_proj, which model.layers.0.mlp.down_proj needs",
        ),
        (lambda tensors: tensors | {"blk.0.attn_q_norm.weight": torch.rand(16)}, "differ in blk.0.attn_q_norm"),
        (lambda tensors: tensors | {"blk.0.attn_gate.weight": torch.randn(64, 64)}, "lacks, blk.0.attn_gate"),
        (lambda tensors: tensors | {"output_norm.weight": tensors["output_norm.weight"].flip(0)}, "in output_norm"),
    ],
)
def test_a_base_with_other_layers_or_norms_is_refused(tmp_path, change, message):
    model = language_model()
    base = write_base(tmp_path / "base.gguf", model, "llama", tensors=change(tensors_of(model, "llama")))
    with pytest.raises(QuantplanError, match=message):
        quant.quantize(model, windows(2), tmp_path / "out.gguf", base=base)


def test_a_base_with_another_chat_template_is_told_of(llama):
    model, _, base = llama
    with_tokenizer(folder := base.parent / "model", lambda: (model,), chat_template="{{ messages }}")
    assert "not the model's" in written(str(folder), None, base).warnings[0]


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
        ({"converter": base.parent}, "nothing to convert"),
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


def test_a_tuned_plan_is_about_as_fast_as_the_preset_of_its_size(llama):
    model, example, base = llama
    batches, preset = windows(12, 32), quant.make_plan(model, example, "gguf", "eager")

    def tuned(recipe):
        plan = quant.tune(
            model, batches, recipe, size=writer_for(model, base).size(preset), base=base, cache=base.parent
        )
        sized = [layer.model_copy(update={"size": plan.layers[name].size}) for name, layer in preset.layers.items()]
        ours, theirs = LlamaCpp().times(plan.layers.values()), LlamaCpp().times(sized)
        return max(one / other for one, other in zip(ours, theirs, strict=True)), plan.measured.tuned.predicted

    time, damage = tuned("gguf")
    time_unpriced, least_damage = tuned({"extends": "gguf", "max_slowdown": inf})
    assert time < 1.1 < time_unpriced and least_damage < damage < 1.4 * least_damage


@llama_cpp.needs_binding
def test_tuning_keeps_a_head_in_float_whose_input_llama_cpp_would_ruin(tmp_path):
    model = language_model()
    model.model.norm.weight.data[::32] *= 1000
    model.lm_head.weight.data[:, ::32] = 0
    outcome = written_as("gguf", model, windows(), tmp_path, size=135_000)
    assert not outcome.plan.layers["lm_head"].quantized and outcome.evaluation.verdict == "kept"
