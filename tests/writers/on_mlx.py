"""Small models of many families, and mlx-lm's logits for a folder."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers

import quant
from quant.plans.recipe import Rule
from tests.backends.cases import relative_error

needs_mlx = pytest.mark.skipif(not find_spec("mlx_lm"), reason="mlx-lm is not installed")

_SIZES = {
    "vocab_size": 160, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "initializer_range": 0.08, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_HEADS = {"head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_DELTA = {f"linear_{key}": 32 for key in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4,
}  # fmt: skip
_STRETCHED = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
_LOCAL_AND_GLOBAL = {"full_attention": _STRETCHED, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}

# By model type. mlx-lm's defaults for the rotary settings are far from these.
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "mistral": {"rope_parameters": _STRETCHED},
    "qwen2": {},
    "qwen3": _HEADS,
    "phi3": {},
    "gemma2": _HEADS,
    "gemma3_text": _HEADS | {"sliding_window_pattern": 2, "rope_parameters": _LOCAL_AND_GLOBAL},
    "cohere": {},
    "olmo2": {},
    "gpt_neox": {"intermediate_size": 512, "hidden_act": "gelu_new"},
    "mamba": {},
    "mixtral": _LOCAL,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _EXPERTS,
    "olmoe": _EXPERTS,
    "granitemoe": _LOCAL,
    "glm4_moe": _ROUTED | _HEADS | {"first_k_dense_replace": 1},
    "deepseek_v3": _ROUTED | _LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "qwen3_next": _EXPERTS | _DELTA | _HEADS | {"shared_expert_intermediate_size": 64},
}
# mlx-lm renames or rescales their weights in an unusual way, so it must be there to be asked.
UNUSUAL = {
    "falcon_h1": {
        "mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16,
        "mlp_multipliers": [0.5, 2.0],
    },
    "gpt2": {"n_ctx": 1024},
    "afmoe": _EXPERTS | _HEADS | {"num_hidden_layers": 4},
    "lfm2_moe": _EXPERTS | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "gemma4_text": _HEADS | {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64,
        "vocab_size_per_layer_input": 160, "hidden_size_per_layer_input": 32,
    },
}  # fmt: skip

# Every width and every group size.
MIXED = {
    "extends": "mlx",
    "weights": {"rounding": "nearest"},
    "rules": [
        {"match": "*.0.*", "weights": {"bits": 3, "group_size": 32}},
        {"match": "*.1.*", "weights": {"bits": 5, "group_size": 128}},
        {"match": "*.1.*down_proj", "weights": {"bits": 2}},
        {"match": "*.0.*att*", "weights": {"bits": 8}},
        {"kind": "embedding", "weights": {"bits": 6}},
    ],
}


def build(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | (FAMILIES | UNUSUAL)[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 or not parameter.any():  # no two norms or biases are alike, as after training
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def windows(count=1, length=24):
    return [{"input_ids": torch.randint(3, 160, (1, length))} for _ in range(count)]


def mlx_logits(folder, batch):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    logits = load_model(folder)[0](mx.array(batch["input_ids"].numpy()))
    return torch.from_numpy(np.array(logits.astype(mx.float32)))


@torch.no_grad()
def errors(model, folder):
    """How far mlx-lm's logits, and the float model's, are from the prepared model's. With the outcome."""
    [batch] = windows()
    names = quant.make_plan(model, batch, "mlx", "eager").layers
    rules = [rule for rule in MIXED["rules"] if any(map(Rule(**rule).matches, names))]
    outcome = quant.quantize(model, [batch], folder, MIXED | {"rules": rules}, cache=False)
    expected = quant.prepare(model, outcome.plan, batch)(**batch).logits
    return relative_error(mlx_logits(folder, batch), expected), relative_error(model(**batch).logits, expected), outcome
