"""Small models of many families, and the trip through a compressed-tensors folder."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import transformers

import quant
from quant.execution.weight_store import reader_of
from quant.rounding.rounded import QuantizedModel
from quant.sources.models.loading import source_of
from quant.writers.compressed_tensors import CompressedTensorsWriter
from quant.writers.writer import FloatModel
from tests import zoo
from tests.backends.cases import FAMILIES, relative_error

_WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**zoo.SMALL, **_WIDE, **_TOKENS, "head_dim": 32}
_VISION = {**zoo.SMALL, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
_IMAGE = 4  # its token, which `zoo.tokens` never draws
_CHANGES = {
    "OPT": {"word_embed_proj_dim": 64},
    "DeepseekV3": {"q_lora_rank": 32, "kv_lora_rank": 32},
    "Llama4": {"head_dim": 32},
}


def _language(family, **sizes):
    settings = {**FAMILIES[family], **_WIDE, **_TOKENS, **_CHANGES.get(family, {}), **sizes}
    return zoo.language(f"{family}ForCausalLM", **settings)


def _with_image(cls, settings, **sizes):
    model = getattr(transformers, cls)
    config = model.config_class(text_config=_TEXT | sizes, vision_config=dict(_VISION), **settings)
    example = zoo.tokens(12)
    example["input_ids"][0, 1:5] = _IMAGE
    return model(config).eval(), {**example, "pixel_values": torch.randn(1, 3, 16, 16)}


MODELS = {family: partial(_language, family) for family in FAMILIES} | {
    "Llava": partial(
        _with_image, "LlavaForConditionalGeneration", {"image_token_index": _IMAGE, "vision_feature_layer": -1}
    ),
    "Gemma3Vision": partial(
        _with_image, "Gemma3ForConditionalGeneration", {"image_token_index": _IMAGE, "mm_tokens_per_image": 4}
    ),
}

_IN_BFLOAT16 = ("w4a16", "nvfp4", "nvfp4-w4a4", "mxfp4", "kv")
IN_BLOCKS = {"hidden_size": 256, "intermediate_size": 384}
_NEAREST = {"extends": "vllm-w4a16", "weights": {"rounding": "nearest"}}
_WIDTHS = [
    {"match": "*.0.*", "weights": {"bits": 3, "group_size": 32}},
    {"match": "*.1.*", "weights": {"bits": 5, "asymmetric": True}},
    {"match": "*.1.*att*", "weights": {"bits": 8, "asymmetric": False, "granularity": "tensor"}},
    {"kind": "experts", "weights": {"bits": 6, "asymmetric": False, "group_size": 32}},
    *({"role": role, "action": "skip"} for role in ("router", "expert_gate", "direct")),
]
_TOWERS = {"role": "tower", "action": "quantize"}
RECIPES = {
    "w4a16": _NEAREST,
    "asymmetric": {**_NEAREST, "weights": {"rounding": "nearest", "asymmetric": True}},
    "mixed": {**_NEAREST, "rules": [{"match": "*.1.*att*", "weights": {"bits": 8}}]},
    "any widths": {"activations": "none", "rules": _WIDTHS},
    "w8a16": "vllm-w8a16",
    "w8a8": "vllm-w8a8",
    "static": {"target": "vllm", "activations": {"asymmetric": True}},
    "fp8": "vllm-fp8",
    "nvfp4": {"extends": "vllm-nvfp4", "weights": {"rounding": "nearest"}},
    "fp8-block": {"extends": "vllm-fp8-block", "weights": {"rounding": "nearest"}},
    "kv": {"extends": "vllm-w8a16", "kv_cache": "fp8"},
    "nvfp4-w4a4": {"extends": "vllm-nvfp4-w4a4", "weights": {"rounding": "nearest"}},
    "mxfp4": {"extends": "vllm-mxfp4", "weights": {"rounding": "nearest"}},
    "towers": {**_NEAREST, "weights": {"rounding": "nearest", "group_size": 32}, "rules": [_TOWERS]},
    "embedding": {"extends": "w4a16", "skip": []},
    "float experts": {**_NEAREST, "rules": [{"kind": "experts", "action": "skip"}]},
}


def build(family, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    model, example = MODELS[family](**sizes)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():  # biases, and the projection of Gemma's images
                parameter.normal_(std=0.02)
            parameter.data = parameter.to(dtype)  # as in a loaded model, whose rotary frequencies stay in float32
    example = {name: each.to(dtype) if each.is_floating_point() else each for name, each in example.items()}
    return model, example


def prepare(model, plan, example):
    prepared = quant.prepare(model, plan, example)
    if plan.in_need_of_data():
        quant.calibrate(prepared, [example])
    return prepared


def writer_for(model, folder):
    return CompressedTensorsWriter(folder, FloatModel(model, reader_of(model), source_of(model, ())))


def write(model, example, recipe, folder):
    """The prepared model that was written, its plan, and what the writer said."""
    plan, writer = quant.make_plan(model, example, recipe, "eager"), writer_for(model, folder)
    writer.check(plan)
    prepared = prepare(model, plan, example)
    folder.mkdir(exist_ok=True)
    notes = writer.write(QuantizedModel.of(prepared), folder)
    assert writer.size(plan) == writer.written_size(folder)
    return prepared, plan, notes


def load(model, folder):
    loaded, report = type(model).from_pretrained(folder, use_kernels=False, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


@torch.no_grad()
def logits(model, example):
    return model(**example).logits.float()


@contextmanager
def scaling_tokens_as_vllm():
    """transformers divides a token's peak by 127.5 for int8. vLLM divides it by 127, and so does the prepared model."""
    from compressed_tensors.quantization.lifecycle import forward

    usual = forward.compute_dynamic_scales_and_zp

    def scales(value, args, **others):
        scale, zero = usual(value=value, args=args, **others)
        return (value.abs().amax(-1, True).clamp(min=1e-12) / 127 if args.type == "int" else scale), zero

    with mock.patch.object(forward, "compute_dynamic_scales_and_zp", scales):
        yield


def errors(family, recipe, folder):
    """How far the loaded model's logits, and the float model's, are from the prepared model's."""
    sizes = IN_BLOCKS if recipe == "fp8-block" else {}
    model, example = build(family, torch.bfloat16 if recipe in _IN_BFLOAT16 else torch.float32, **sizes)
    prepared, plan, _ = write(model, example, RECIPES[recipe], folder)
    loaded = load(model, folder)
    stacks = [layer for name, layer in plan.layers.items() if layer.kind == "experts" and name in loaded.state_dict()]
    if any(layer.input for layer in stacks):  # transformers leaves the inputs of a stack of experts in float
        for layer in stacks:
            layer.input = None
        prepared = prepare(model, plan, example)
    expected = logits(prepared, example)
    with scaling_tokens_as_vllm():
        return [relative_error(logits(each, example), expected) for each in (loaded, model)]
