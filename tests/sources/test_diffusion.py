import json

import diffusers
import pytest
import torch

import quant
from quant.sources.models.loading import load_model

BLOCKS = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1, "in_channels": 4}
JOINT = {"joint_attention_dim": 10, "pooled_projection_dim": 6}
MODELS = {
    "UNet2DConditionModel": {
        **BLOCKS,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 10,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 20,
    },
    "DiTTransformer2DModel": {**HEADS, "sample_size": 8},
    "SD3Transformer2DModel": {**HEADS, **JOINT, "sample_size": 8, "caption_projection_dim": 24},
    "FluxTransformer2DModel": {**HEADS, **JOINT, "num_single_layers": 1, "axes_dims_rope": (4, 4, 4)},
    "WanTransformer3DModel": {**HEADS, "text_dim": 10, "ffn_dim": 16},
    "AutoencoderKL": {"block_out_channels": (8,), "norm_num_groups": 4, "sample_size": 8},
}


def made(name):
    return getattr(diffusers, name)(**MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_planned_alike_with_and_without_weights(name, tmp_path):
    made(name).save_pretrained(tmp_path)
    loaded, hollow = (load_model(str(tmp_path), no_weights=flag) for flag in (False, True))
    plan = quant.make_plan(loaded.model, loaded.example, frontend="eager")
    weighted = {name for name, each in loaded.model.named_modules() if type(each) in (torch.nn.Linear, torch.nn.Conv2d)}
    assert weighted <= set(plan.layers)
    assert quant.make_plan(hollow.model, hollow.example).layers == plan.layers


@pytest.mark.parametrize("options", [{"max_shard_size": "20KB"}, {"variant": "fp16"}])
def test_of_a_pipeline_the_denoiser_is_taken(options, tmp_path):
    unet = made("UNet2DConditionModel")
    unet.save_pretrained(tmp_path / "unet", **options)
    parts = {"scheduler": "DDIMScheduler", "vae": "AutoencoderKL", "unet": "UNet2DConditionModel"}
    index = {name: ["diffusers", cls] for name, cls in parts.items()} | {"safety_checker": [None, None]}
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionPipeline", **index}))
    source = load_model(str(tmp_path))
    torch.testing.assert_close(source.model.state_dict(), unet.state_dict(), rtol=0, atol=0)
    assert "Taking its unet" in source.notes[0]
