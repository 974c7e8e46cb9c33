import re

import pytest
import torch

import quant
from quant.backends import export_plan
from tests import llama_cpp, zoo
from tests.llama_cpp import needs_llama_cpp

RULES = [
    {"match": "re:.*\\.1\\..*(down_proj|mlp.c_proj)", "weights": {"format": "q5_k"}},
    {"match": "re:.*\\.0\\..*(o_proj|attn.c_proj)", "action": "skip"},
]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "down"), [("llama", "ffn_down"), ("gpt2", "ffn_down"), ("mixtral", "ffn_down_exps")]
)
def test_llama_quantize_gives_the_plan_s_types(cli, tmp_path, family, down):
    model, example = llama_cpp.build(family, num_hidden_layers=11 if family == "llama" else 2)
    quant.make_plan(model, example, {"extends": "gguf", "rules": RULES}, "eager").save("plan.yaml")
    assert cli("export", "plan.yaml", "--to", "llama.cpp", "-o", "types.txt").status == 0
    base = llama_cpp.write_base(tmp_path / "base.gguf", model, family)
    llama_cpp.run("llama-quantize", "--tensor-type-file", "types.txt", base, "out.gguf", "Q8_0", 1)

    special = {"token_embd": "Q8_0" if family != "mixtral" else "IQ4_NL", "output": "Q8_0", "position_embd": "F32"}
    special |= {"blk.0.attn_output": "F16", f"blk.1.{down}": "Q5_K"}
    for name, (kind, values) in llama_cpp.read("out.gguf").items():
        usual = "F32" if values.dim() == 1 or "gate_inp" in name else "Q4_K" if values.shape[-1] == 256 else "IQ4_NL"
        assert kind == special.get(name.removesuffix(".weight"), usual), name


@needs_llama_cpp
@pytest.mark.parametrize(("planned", "written"), [("iq1_s", "IQ1_M"), ("iq2_xxs", "IQ2_S"), ("iq2_xs", "IQ2_S")])
def test_the_embedding_and_the_head_get_a_type_that_needs_no_importance(cli, tmp_path, planned, written):
    model, example = llama_cpp.build("llama", hidden_size=256, tie_word_embeddings=False)
    rules = [{"match": name, "weights": {"format": planned}} for name in ("model.embed_tokens", "lm_head")]
    quant.make_plan(model, example, {"extends": "gguf", "rules": rules}, "eager").save("plan.yaml")
    assert cli("export", "plan.yaml", "--to", "llama.cpp", "-o", "types.txt").status == 0
    base = llama_cpp.write_base(tmp_path / "base.gguf", model, "llama")
    llama_cpp.run("llama-quantize", "--tensor-type-file", "types.txt", base, "out.gguf", "Q8_0", 1)
    tensors = llama_cpp.read("out.gguf")
    assert {tensors[f"{name}.weight"][0] for name in ("token_embd", "output")} == {written}


def test_each_pattern_takes_one_tensor():
    plan = quant.make_plan(*zoo.llama(num_hidden_layers=11), "gguf", "eager")
    patterns = [line.partition("=")[0] for line in export_plan(plan, "llama.cpp").text.split()]
    for name in ("output.weight", "blk.1.attn_output.weight", "blk.10.attn_output.weight"):
        assert sum(bool(re.search(pattern, name)) for pattern in patterns) == 1


def test_other_settings_become_the_nearest_types_and_unknown_names_are_gaps():
    export = export_plan(quant.make_plan(*zoo.llama(), "int8", "eager"), "llama.cpp")
    assert {gap.exported for gap in export.gaps} == {"q8_0, input float"}
    unknown = zoo.Lambda(lambda self, x: self.mine(x), mine=torch.nn.Linear(32, 32))
    (gap,) = export_plan(quant.make_plan(unknown, torch.ones(1, 32), "gguf"), "llama.cpp").gaps
    assert "no name for it" in gap.why
