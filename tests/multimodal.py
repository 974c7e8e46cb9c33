"""Small models that read images and text, saved as their makers publish them, with a processor and a chat template."""

import torch
import transformers as T
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MARKS = {
    "image_token": "<image_pad>", "video_token": "<|video|>", "boi_token": "<boi>", "eoi_token": "<eoi>",
    "vision_start_token": "<start>", "vision_end_token": "<end>", "audio_token": "<audio>", "boa_token": "<boa>",
    "eoa_token": "<eoa>",
}  # fmt: skip
WORDS = ["<pad>", "</s>", "<s>", *MARKS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]

_ID = {f"{name}_id": WORDS.index(mark) for name, mark in MARKS.items()}
_TEXT = {
    "vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
}  # fmt: skip
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN_VISION = {
    "depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4,
    "num_position_embeddings": 16,
}  # fmt: skip
_QWEN_IDS = {name: _ID[name] for name in _ID if name.startswith(("image", "video", "vision"))}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}


def _tokenizer():
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<pad>"}
    return T.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=MARKS, **special)


def _template(image):
    part = "{{ '" + image + "' if part.type == 'image' else part.text }}"
    return (
        "<s>{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
        + part
        + "{% endfor %}{% endfor %}"
    )


def _qwen_processor():
    images = T.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1024})
    template = _template("<start><image_pad><end>")
    return T.Qwen3VLProcessor(images, _tokenizer(), T.Qwen3VLVideoProcessor(), chat_template=template)


def qwen3_vl():
    vision = _QWEN_VISION | {"deepstack_visual_indexes": [0]}
    config = T.Qwen3VLConfig(text_config=_TEXT | {"rope_parameters": _ROPE}, vision_config=vision, **_QWEN_IDS)
    return T.Qwen3VLForConditionalGeneration(config), _qwen_processor(), {}


def qwen3_5():
    text = _TEXT | {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_key_heads": 2, "head_dim": 64,
        "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}, "mtp_num_hidden_layers": 1,
    }  # fmt: skip
    model = T.Qwen3_5ForConditionalGeneration(
        T.Qwen3_5Config(text_config=text, vision_config=_QWEN_VISION, **_QWEN_IDS)
    )
    block = model.model.language_model.layers[-1].state_dict()
    draft = {f"mtp.layers.0.{name}": torch.randn_like(tensor) for name, tensor in block.items()}
    draft |= {f"mtp.{name}.weight": torch.randn(64) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return model, _qwen_processor(), draft | {"mtp.fc.weight": torch.randn(64, 128)}


def gemma3():
    ids = {f"{name}_token_index": _ID[f"{name}_token_id"] for name in ("image", "boi", "eoi")}
    config = T.Gemma3Config(text_config=_TEXT, vision_config=_VISION | {"image_size": 16}, mm_tokens_per_image=4, **ids)
    model, images = T.Gemma3ForConditionalGeneration(config), T.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
    return model, T.Gemma3Processor(images, _tokenizer(), chat_template=_template("<boi>"), image_seq_length=4), {}


def gemma4():
    """The published checkpoints also have keys and values for the layers that share those of earlier ones."""
    text = _TEXT | {
        "global_head_dim": 16, "vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2,
    }  # fmt: skip
    vision = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    ids = {name: _ID[name] for name in _ID if not name.startswith(("vision", "eoa"))}
    config = T.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio, **ids)
    media = T.Gemma4AudioFeatureExtractor(), T.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    template = _template("<image_pad>")
    processor = T.Gemma4Processor(*media, _tokenizer(), T.Gemma4VideoProcessor(), chat_template=template)
    shared = (f"model.language_model.layers.{index}.self_attn.{each}_proj.weight" for index in (2, 3) for each in "kv")
    model = T.Gemma4ForConditionalGeneration(config)
    for layer in model.model.language_model.layers:  # it does not scale its scores, so untrained, they are chaotic
        torch.nn.init.constant_(layer.self_attn.q_norm.weight, 0.25)
    return model, processor, {name: torch.randn(32, 64) for name in shared}


FAMILIES = {each.__name__: each for each in (qwen3_vl, qwen3_5, gemma3, gemma4)}


def save(family, folder):
    """Returns the tensors that transformers does not load."""
    torch.manual_seed(0)
    model, processor, unloaded = FAMILIES[family]()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | unloaded, folder / "model.safetensors", {"format": "pt"})
    (folder / "LICENSE").write_text("Do as you like.")
    return unloaded


def sentence(length):
    return "".join(map(chr, torch.randint(ord("a"), ord("z"), (length,)).tolist()))
