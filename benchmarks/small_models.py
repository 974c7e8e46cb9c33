"""Small, randomly initialised members of many model families."""

import copy

import torch
from torch import nn

TRANSFORMERS = """
albert bart bert big_bird bloom camembert codegen cohere cohere2 convbert ctrl deberta deberta-v2 distilbert electra
ernie esm exaone4 falcon fnet funnel gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite
llama longformer m2m_100 marian mbart mistral mobilebert modernbert mpnet mpt mt5 nemotron olmo olmo2 opt pegasus
persimmon phi phi3 qwen2 qwen3 roberta roformer smollm3 squeezebert stablelm starcoder2 t5 xglm xlm-roberta xlnet
dbrx deepseek_v2 deepseek_v3 ernie4_5_moe glm4_moe gpt_oss granitemoe jetmoe llama4_text mixtral nllb-moe olmoe
phimoe qwen2_moe qwen3_moe switch_transformers
bamba falcon_mamba jamba lfm2 mamba mamba2 qwen3_next recurrent_gemma rwkv
beit bit convnext convnextv2 deit detr dinov2 mobilenet_v2 mobilevit poolformer regnet resnet segformer swin swinv2
videomae vit yolos
audio-spectrogram-transformer data2vec-audio encodec hubert moonshine speech_to_text wav2vec2 wav2vec2-bert wavlm
whisper
blip clip gemma3 idefics3 llava llava_next paligemma qwen2_5_vl qwen2_audio qwen2_vl siglip
""".split()  # noqa: SIM905

TIMM = """
beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny convmixer_768_32 convnext_atto
crossvit_tiny_240 cspresnet50 davit_tiny deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small
efficientformer_l1 efficientnet_b0 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny
ghostnet_050 gmlp_ti16_224 hgnetv2_b0 hrnet_w18_small inception_next_atto levit_128s mambaout_femto maxvit_pico_rw_256
mixer_s32_224 mixnet_s mobilenetv3_small_050 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_resnet26 pit_ti_224
poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 res2net50_14w_8s resnest14d resnetv2_50 rexnet_100 selecsls42
sequencer2d_s skresnet18 swin_tiny_patch4_window7_224 tiny_vit_5m_224 tresnet_m ese_vovnet19b_dw xcit_nano_12_p16_224
""".split()  # noqa: SIM905

_SIZES = {
    "hidden_size d_model n_embd dim embedding_size embedding_dim word_embed_proj_dim projection_dim lru_width "
    "true_hidden_size intra_bottleneck_size attention_hidden_size pooler_hidden_size output_hidden_size "
    "out_hidden_size embed_dim projection_size codebook_dim": 64,
    "intermediate_size ffn_dim d_ff d_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp": 96,
    "moe_intermediate_size shared_expert_intermediate_size": 48,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers depth": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads kv_n_heads encoder_num_attention_heads decoder_num_attention_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads": 4,
    "head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_top_k moe_k n_group": 2,
    "topk_group first_k_dense_replace": 1,
    "max_source_positions": 64,
    "vocab_size": 128,
}
_SMALL = {name: size for names, size in _SIZES.items() for name in names.split()}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_PATCHES = {"image_size": 32, "patch_size": 8}

# What the sizes above get wrong for a family. None keeps the family's own value.
_EXCEPTIONS = {
    "bamba": {
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "attn_layer_indices": [1],
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": {"head_dim": 8, "num_experts_per_tok": 2},
    "deepseek_v3": {"head_dim": 8},
    "detr": {"backbone_config": {"model_type": "resnet", "depths": [1] * 4, "out_features": ["stage4"]}},
    "beit": {"out_features": None, "out_indices": None},
    "dinov2": {"out_features": None, "out_indices": None},
    "nemotron": {"num_key_value_heads": 4},
    "esm": {"vocab_size": 128, "pad_token_id": 1},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gemma3": {"vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "idefics3": {"vision_config": _PATCHES},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "longformer": {"attention_window": 8},
    "mamba": {"intermediate_size": 128},
    "falcon_mamba": {"intermediate_size": 128},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "paligemma": {"vision_config": _PATCHES},
    "qwen2_5_vl": {"text_config": _ROPE},
    "qwen2_vl": {"text_config": _ROPE},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "switch_transformers": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "encoder_sparse_step": 2,
        "decoder_sparse_step": 2,
    },
}


def small_config(model_type: str):
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    return config_class.from_dict(_shrunk(config_class().to_dict(), _EXCEPTIONS.get(model_type, {})))


def from_transformers(model_type: str) -> tuple[nn.Module, dict]:
    from quant.sources.models.config_examples import example_for
    from quant.sources.models.hub import model_class

    config = small_config(model_type)
    cls = model_class(config)
    model = cls.from_config(config) if hasattr(cls, "from_config") else cls(config)
    return stirred(model), example_for(model)


def from_timm(name: str) -> tuple[nn.Module, torch.Tensor]:
    from quant.sources.models.loading import load_model

    source = load_model(f"timm:{name}")
    return stirred(source.model), source.example


def _shrunk(settings: dict, exceptions: dict) -> dict:
    small = {}
    for key, value in (settings | {k: v for k, v in exceptions.items() if not isinstance(v, dict)}).items():
        if key.endswith("config") and isinstance(value, dict) and "backbone" not in key:
            value = _shrunk(value, exceptions.get(key, {}))
        elif key in exceptions:
            value = copy.deepcopy(exceptions[key])
        elif type(value) is int and key in _SMALL and value > 0:
            value = _SMALL[key] if "depths" not in settings else value
        elif type(value) is int and "token_i" in key and value >= _SMALL["vocab_size"]:
            value = 100 + len(small) % 28
        elif key.endswith("layer_types") and value:
            value = value[-2:]
        small[key] = value
    return small


def stirred(model: nn.Module) -> nn.Module:
    """Fresh norms and biases are the identity, which would hide sign changes."""
    with torch.no_grad():
        for tensor in (*model.parameters(), *(b for name, b in model.named_buffers() if "running_mean" in name)):
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()
