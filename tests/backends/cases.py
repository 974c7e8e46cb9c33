"""Models and helpers for the back ends' tests. A model is built and analysed once."""

from functools import cache, partial

import torch

import analyzer
from quant import make_plan
from quant.backends.checker import read
from quant.backends.checks import findings_of
from quant.backends.replay import CheckedModel
from tests import zoo

_EXPERTS = {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _t5():
    model, example = zoo.language("T5ForConditionalGeneration", d_kv=16, d_ff=64, num_decoder_layers=1)
    return model, {**example, "decoder_input_ids": example["input_ids"]}


def _idle():
    model, example = zoo.llama()
    model.spare = torch.nn.Linear(32, 32)
    return model, example


BUILDERS = {
    "dense": zoo.llama,
    "wide": lambda: zoo.llama(hidden_size=64),
    "deep": lambda: zoo.llama(num_hidden_layers=11),
    "tied": lambda: zoo.llama(tie_word_embeddings=True),
    "idle": _idle,
    "backbone": lambda: zoo.language("LlamaModel"),
    "gpt2": zoo.gpt2,
    "bert": zoo.bert,
    "distilbert": lambda: zoo.language("DistilBertForSequenceClassification", hidden_dim=64),
    "t5": _t5,
    "phi3": lambda: zoo.language("Phi3ForCausalLM", **_SPECIAL_TOKENS),
    "gemma2": lambda: zoo.language("Gemma2ForCausalLM", num_key_value_heads=1, head_dim=16),
    "nemotron": lambda: zoo.language("NemotronForCausalLM", num_key_value_heads=2),
    "experts": zoo.mixtral,
    "mixed": lambda: zoo.language(
        "Qwen2MoeForCausalLM", **_EXPERTS, shared_expert_intermediate_size=32, mlp_only_layers=[0]
    ),
    "cnn": zoo.residual,
}

_HEADS = {"head_dim": 16}
_ROUTED = {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, **_EXPERTS}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    **{name: {} for name in ("Llama", "Mistral", "Qwen2", "Phi3", "Cohere", "Bloom", "Granite", "Olmo2", "Olmo3")},
    **{name: {} for name in ("Exaone4", "Falcon", "GPTNeoX")},
    **dict.fromkeys(("Qwen3", "Gemma2", "Gemma3"), _HEADS),
    **dict.fromkeys(("Mixtral", "GraniteMoe"), _LOCAL),
    "OPT": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "Qwen3Moe": _EXPERTS,
    "Qwen2Moe": {**_EXPERTS, "shared_expert_intermediate_size": 32},
    "Glm4Moe": _ROUTED | _HEADS,
    "DeepseekV3": _ROUTED | _LATENT,
    "GptOss": _LOCAL | _HEADS,
    "Llama4": {"num_local_experts": 4, "intermediate_size_mlp": 64, **_HEADS},
}
BUILDERS |= {
    name: partial(zoo.language, f"{name}ForCausalLM", **{"num_key_value_heads": 2, **_SPECIAL_TOKENS, **settings})
    for name, settings in FAMILIES.items()
}


def build(name):
    """A model of one's own, to change."""
    torch.manual_seed(0)
    return BUILDERS[name]()


shared = cache(build)


@cache
def subject(name):
    model, example = shared(name)
    return CheckedModel(model, analyzer.analyze(analyzer.capture(model, example, "eager")))


def plan_for(name, recipe="int8"):
    return make_plan(*shared(name), recipe, "eager")


def replayed(name, file):
    return read(file, None).replay(subject(name))


def predicted(name, file):
    """The modules that the replay says would be quantized."""
    found = replayed(name, file)
    return {module for module in found.schemes if found.parts[module].layer or module in found.reachable}


def findings(name, file):
    return findings_of(replayed(name, file), subject(name))


def planned(plan):
    return {name for name, layer in plan.layers.items() if layer.quantized}


def compressor(smoother=None, **settings):
    """An llm-compressor recipe. By default, the usual one."""
    usual = {"ignore": ["lm_head"]} if "config_groups" in settings else {"scheme": "W8A8", "ignore": ["lm_head"]}
    return {"a_stage": {"a_modifiers": {**(smoother or {}), "QuantizationModifier": usual | settings}}}


def bitsandbytes(*skips):
    return {"load_in_8bit": True, "llm_int8_skip_modules": list(skips) or None}


INT8 = {"_type": "Int8WeightOnlyConfig", "_version": 2, "_data": {}}


def torchao(table):
    return {"_type": "FqnToConfig", "_version": 1, "_data": {"fqn_to_config": table}}


def fms(**settings):
    return {"nbits_w": 8, "nbits_a": 8, **settings}


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())
