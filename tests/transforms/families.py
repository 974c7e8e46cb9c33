"""Small language models of many families, and a way to take the defaults out of any model."""

import torch
from torch import nn

from tests import zoo

_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {
    "num_key_value_heads": 2, "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 24,
    "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8,
}  # fmt: skip

_QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_MLP = "mlp.gate_proj mlp.up_proj"
_DOWN = {"mlp.up_proj": "mlp.down_proj"}
_VALUES = {"self_attn.v_proj": "self_attn.o_proj"}
_LLAMA = {"input_layernorm": _QKV, "post_attention_layernorm": _MLP, **_VALUES, **_DOWN}
_GEMMA2 = {"input_layernorm": _QKV, "pre_feedforward_layernorm": _MLP, **_VALUES, **_DOWN}
_ROUTED = {"input_layernorm": _QKV, "post_attention_layernorm": "mlp.gate mlp.experts.gate_up_proj", **_VALUES}


def _fused(attention):
    qkv = f"{attention}.query_key_value"
    return {"input_layernorm": qkv, "post_attention_layernorm": "mlp.dense_h_to_4h", qkv: f"{attention}.dense"}


# Class, settings, and the pairs in the second block. The pairs are model-labelled.
# fmt: off
FAMILIES = {
    "llama": ("LlamaForCausalLM", _GROUPED, _LLAMA),
    "mistral": ("MistralForCausalLM", _GROUPED, _LLAMA),
    "qwen2": ("Qwen2ForCausalLM", _GROUPED, _LLAMA),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED, _LLAMA),
    "stablelm": ("StableLmForCausalLM", {"num_key_value_heads": 2}, _LLAMA),
    "gemma": ("GemmaForCausalLM", _GROUPED, _LLAMA),
    "gemma2": ("Gemma2ForCausalLM", _GROUPED, _GEMMA2),
    "gemma3": ("Gemma3ForCausalLM", _GROUPED, _GEMMA2),
    "olmo2": ("Olmo2ForCausalLM", {}, {**_VALUES, **_DOWN}),
    "gpt2": ("GPT2LMHeadModel", {}, {"ln_1": "attn.c_attn", "attn.c_attn": "attn.c_proj", "ln_2": "mlp.c_fc"}),
    "gptj": ("GPTJForCausalLM", {"rotary_dim": 4},
             {"ln_1": "attn.q_proj attn.k_proj attn.v_proj mlp.fc_in", "attn.v_proj": "attn.out_proj"}),
    "gpt_neox": ("GPTNeoXForCausalLM", {}, _fused("attention")),
    "bloom": ("BloomForCausalLM", {}, _fused("self_attention")),
    "falcon": ("FalconForCausalLM", {}, {"input_layernorm": "self_attention.query_key_value mlp.dense_h_to_4h",
               "self_attention.query_key_value": "self_attention.dense"}),
    "opt": ("OPTForCausalLM", {"ffn_dim": 64, "word_embed_proj_dim": 32}, {"self_attn_layer_norm": _QKV,
            "self_attn.v_proj": "self_attn.out_proj", "final_layer_norm": "fc1", "fc1": "fc2"}),
    "phi": ("PhiForCausalLM", {}, {"input_layernorm": f"{_QKV} mlp.fc1", "self_attn.v_proj": "self_attn.dense"}),
    "phi3": ("Phi3ForCausalLM", {}, {"input_layernorm": "self_attn.qkv_proj", "self_attn.qkv_proj": "self_attn.o_proj",
             "post_attention_layernorm": "mlp.gate_up_proj", "mlp.gate_up_proj": "mlp.down_proj"}),
    "cohere": ("CohereForCausalLM", {}, {"input_layernorm": f"{_QKV} {_MLP}", **_VALUES, **_DOWN}),
    "nemotron": ("NemotronForCausalLM", _GROUPED,
                 {"input_layernorm": _QKV, "post_attention_layernorm": "mlp.up_proj", **_VALUES}),
    "mixtral": ("MixtralForCausalLM", {**_GROUPED, "num_local_experts": 4}, _ROUTED),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_GROUPED, **_EXPERTS}, _ROUTED),
    "dense_and_experts": ("Qwen3MoeForCausalLM", {**_GROUPED, **_EXPERTS, "mlp_only_layers": [1]}, _LLAMA),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _LATENT, {
        "input_layernorm": "self_attn.q_a_proj self_attn.kv_a_proj_with_mqa",
        "self_attn.q_a_layernorm": "self_attn.q_b_proj",
        "self_attn.kv_a_layernorm": "self_attn.kv_b_proj",
        "self_attn.kv_b_proj": "self_attn.o_proj",
        "post_attention_layernorm":
            "mlp.gate mlp.experts.gate_up_proj mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
        "mlp.shared_experts.up_proj": "mlp.shared_experts.down_proj",
    }),
}
# fmt: on


def family(name, **settings):
    class_name, own, _ = FAMILIES[name]
    model, example = zoo.language(class_name, **{**_IDS, **own, **settings})
    return randomised(model), example


def expected_pairs(name):
    return {producer: set(consumers.split()) for producer, consumers in FAMILIES[name][2].items()}


def second_block(plan):
    return {
        pair.producer.partition(".1.")[2]: {name.partition(".1.")[2] for name in pair.consumers}
        for pair in plan.smoothing
        if ".1." in pair.producer
    }


@torch.no_grad()
def randomised(model):
    """Default statistics, gains and biases are ones and zeros, which would hide a wrong formula."""
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.7, 1.5)
        for parameter in module.parameters(recurse=False):
            if parameter.squeeze().dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
            elif not parameter.any():
                nn.init.normal_(parameter, std=0.02)
    return model.eval()
