"""Small language models as GGUF bases, laid out as llama.cpp's converter does it, and llama.cpp's logits for a file."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from tests import zoo

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-results"), reason="llama.cpp is not on the PATH")
needs_binding = pytest.mark.skipif(not find_spec("llama_cpp"), reason="llama-cpp-python is not installed")
needs_converter = pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="$LLAMA_CPP names no checkout")

HEADS = 4
SIZES = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": HEADS}
COMMON = {**SIZES, "initializer_range": 0.08, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}

# Class, GGUF architecture, and settings.
FAMILIES = {
    "llama": ("LlamaForCausalLM", "llama", {**GROUPED, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", "gpt2", {"n_positions": 512}),
    "phi3": ("Phi3ForCausalLM", "phi3", {}),
    "neox": ("GPTNeoXForCausalLM", "gptneox", {"rotary_pct": 1.0, "hidden_act": "gelu_new"}),
    "qwen3": ("Qwen3ForCausalLM", "qwen3", GROUPED),
    "mixtral": ("MixtralForCausalLM", "llama", {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        "qwen3moe",
        {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True},
    ),
}


def build(family, **settings):
    class_name, _, own = FAMILIES[family]
    return zoo.language(class_name, **COMMON | own | settings)


def tensors_of(model, family):
    """By GGUF name."""
    architecture = FAMILIES[family][1]
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        for part, weight in _converted(name, parameter.detach().float(), architecture):
            tensors[names.get_name(part, (".weight", ".bias"))] = weight.contiguous()
    return tensors


def _converted(name, weight, architecture):
    if name.endswith("experts.gate_up_proj"):
        halves = zip(("gate", "up"), weight.chunk(2, 1), strict=True)
        return [(name.replace("gate_up", half) + ".weight", part) for half, part in halves]
    if name.endswith("experts.down_proj"):
        name += ".weight"
    elif architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        weight = weight.unflatten(0, (-1, 2, GROUPED["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    elif "query_key_value" in name:
        weight = weight.unflatten(0, (HEADS, 3, -1)).transpose(0, 1).flatten(0, 2)
    elif ".c_" in name and weight.dim() == 2:
        weight = weight.T
    return [(name, weight)]


def write_base(path, model, family, dtype=torch.float16, tensors=None, drafts=0):
    writer = gguf.GGUFWriter(path, FAMILIES[family][1])
    _describe(writer, model.config, drafts)
    for name, tensor in (tensors or tensors_of(model, family)).items():
        if tensor.dim() == 1 or "gate_inp" in name or "position_embd" in name or dtype == torch.float32:
            writer.add_tensor(name, tensor.numpy())
        else:
            kind = gguf.GGMLQuantizationType["F16" if dtype == torch.float16 else "BF16"]
            writer.add_tensor(name, tensor.to(dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe(writer, config, drafts):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    writer.add_block_count(config.num_hidden_layers + drafts)
    if drafts:
        writer.add_nextn_predict_layers(drafts)
    writer.add_context_length(512)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(getattr(config, "num_key_value_heads", HEADS))
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", 1e-5))
    writer.add_parallel_residual(True)
    if rope := getattr(config, "rope_parameters", None):
        writer.add_rope_freq_base(rope["rope_theta"])
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(4)
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_expert_used_count(config.num_experts_per_tok)
    pairs = [f"a {letter}" for letter in "abcdefgh"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*bytes_to_unicode().values(), *(pair.replace(" ", "") for pair in pairs)])
    writer.add_token_merges(pairs)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def stand_in_checkout(folder, model, code=""):
    """Its converter writes a base of this Llama at once, whatever it is given, after it has run the code."""
    folder = Path(folder).absolute()
    folder.mkdir()
    write_base(folder / "base.gguf", model, "llama")
    script = (
        "import pathlib, shutil, sys\n"
        "model, output = pathlib.Path(sys.argv[1]), sys.argv[sys.argv.index('--outfile') + 1]\n"
        f"print(*sys.argv[6:] or ['all'], file=open({str(folder.with_suffix('.log'))!r}, 'a'))\n"
        f"{code}\n"
        "shutil.copyfile(pathlib.Path(__file__).with_name('base.gguf'), output)\n"
    )
    (folder / "convert_hf_to_gguf.py").write_text(script)
    return folder


def read(path):
    """Each tensor's type and values, as the gguf package decodes them."""
    return {
        tensor.name: (tensor.tensor_type.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in gguf.GGUFReader(path).tensors
    }


def run(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-3000:]


def logits_of(path):
    """The tokens of a prompt, and what llama.cpp predicts after each."""
    results = path.with_suffix(".results")
    prompt = (
        "The quick brown fox jumps over the lazy dog, and runs for the hills."  # a multiple of 4 tokens, or it fails
    )
    run("llama-results", "-m", path, "-p", prompt, "-o", results, "-t", 1, "-c", 256, "--fit", "off")
    tokens, logits = (torch.tensor(np.array(tensor.data)) for tensor in gguf.GGUFReader(results).tensors)
    return tokens.long()[None], logits.view(len(tokens), -1)
