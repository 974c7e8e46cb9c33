"""Small models with random weights, through llama.cpp's real converter, our writer, and llama.cpp itself.

LLAMA_CPP=CHECKOUT python -m benchmarks.gguf_families [FAMILY ...]

It needs llama-cpp-python. The converter knows a tokenizer by its behaviour, so the models borrow GPT-2's.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

import quant
from analyzer.capture.inputs import read_example
from quant.writers.gguf.runtime import on_llama_cpp

SMALL = {
    "vocab_size": 50272,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
QWEN3_5 = {
    **GROUPED,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,  # `out_proj` then has two blocks of 256, between which the converter moves heads
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    "mtp_num_hidden_layers": 1,
}
FAMILIES = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": {**QWEN3_5, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 256},
    "gemma3_text": {**GROUPED, "vocab_size": 50257, "query_pre_attn_scalar": 32, "sliding_window": 16},
    "gpt_oss": {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "falcon_h1": {
        **GROUPED,
        "mamba_d_ssm": 256,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
        "embedding_multiplier": 5.66,
        "lm_head_multiplier": 0.39,
        "key_multiplier": 0.39,
        "attention_out_multiplier": 0.94,
        "mlp_multipliers": [0.88, 0.58],
        "ssm_in_multiplier": 1.25,
        "ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.35],
        "ssm_out_multiplier": 0.23,
    },
    "mamba2": {"expand": 4, "num_heads": 4, "head_dim": 64, "state_size": 32, "n_groups": 1, "chunk_size": 16},
    "mixtral": {**GROUPED, "num_local_experts": 4},
    "qwen2_moe": {**GROUPED, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 256},
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
    },
}
# Q8_0 is then only what a tensor has fallen back to.
RECIPE = {"extends": "gguf", "rules": [{"role": "last", "weights": {"format": "q5_0"}}]}


def tokenizer_for(family: str) -> transformers.PreTrainedTokenizerBase:
    if family != "qwen3_5_moe_text":
        return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    # transformers reads any tokenizer of this family as Qwen's. llama.cpp's checkout has that vocabulary.
    fields = gguf.GGUFReader(Path(os.environ["LLAMA_CPP"], "models", "ggml-vocab-qwen35.gguf")).fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=[tuple(each.split(" ")) for each in merges])


def save(family: str, folder: Path) -> None:
    """As the family is published. The Qwen3.5 with experts is as transformers saves it, without its draft block."""
    torch.manual_seed(0)
    tokenizer = tokenizer_for(family)
    sizes = SMALL | {"vocab_size": max(SMALL["vocab_size"], len(tokenizer))}
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # no two norms are alike after training
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tensors, settings = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    if family == "qwen3_5_text":
        block = {f"layers.0.{name}": each.shape for name, each in model.model.layers[-1].state_dict().items()}
        others = {f"{name}.weight": (64,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes = block | others | {"fc.weight": (64, 128)}
        tensors |= {f"mtp.{name}": 0.08 * torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    if family == "gpt_oss":
        settings["quantization_config"] = {"quant_method": "mxfp4"}
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32)).byte()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))


def judge(family: str, folder: Path) -> tuple[float, quant.Outcome]:
    """llama.cpp's distance from the prepared model, as a share of the float model's. Near 0 is agreement."""
    save(family, folder / "model")
    batches, unseen = [{"input_ids": torch.randint(50000, (2, 64))}], {"input_ids": torch.randint(50000, (1, 24))}
    outcome = quant.quantize(str(folder / "model"), batches, folder / "ours.gguf", RECIPE, check=False, cache=False)
    dequantizing = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if family == "gpt_oss" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **dequantizing).float()
    quant.quantize(str(folder / "model"), batches, folder / "prepared", plan=outcome.plan, check=False, cache=False)
    with torch.no_grad(), on_llama_cpp(outcome.path, model, [read_example(unseen)]) as run:
        theirs, in_float = run(read_example(unseen))["logits"], model(**unseen).logits
        ours = quant.load(folder / "prepared", model, batches[0])(**unseen).logits
    return float((theirs - ours).norm(dim=-1).median() / (in_float - ours).norm(dim=-1).median()), outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY")
    for family in parser.parse_args().families:
        with tempfile.TemporaryDirectory() as folder:
            share, outcome = judge(family, Path(folder))
            types = Counter(tensor.tensor_type.name for tensor in gguf.GGUFReader(outcome.path).tensors)
            print("\n  ".join([f"{family:18}{share:.3f}  {dict(types)}", *outcome.warnings]), flush=True)


if __name__ == "__main__":
    main()
