import json

import torch
from safetensors.torch import load_file, save_file

from quant.sources.models.loading import load_model
from tests import zoo

WORDS = ["[UNK]", "the", "cat", "sat", "down", "dog", "ran", "off", ",", '"', "café", "<s>", "user", "assistant"]


def with_tokenizer(folder, make, *, starts_with_bos=False, **settings):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if starts_with_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", WORDS.index("<s>"))])
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", **settings).save_pretrained(folder)
    make()[0].save_pretrained(folder)
    return load_model(str(folder))


def sentences(batches):
    return [" ".join(WORDS[token] for token in batch["input_ids"][0]) for batch in batches]


def rewrite(folder, change, **settings):
    """Changes a saved model's tensors, and adds to its config."""
    path, config = folder / "model.safetensors", folder / "config.json"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def save_gpt_oss(folder):
    """With its experts in MXFP4, as it is published. Returns the checkpoint's tensors."""
    settings = {"num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1}
    with_tokenizer(folder, lambda: zoo.language("GptOssForCausalLM", **settings))

    def as_mxfp4(state):
        for name in [name for name in state if name.endswith("_proj")]:
            experts, inputs, outputs = state.pop(name).shape
            state[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            state[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32)).byte()
        return state

    rewrite(folder, as_mxfp4, quantization_config={"quant_method": "mxfp4"})
    return load_file(folder / "model.safetensors")
