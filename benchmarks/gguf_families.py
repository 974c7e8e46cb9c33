"""Small expert models with random weights, through llama.cpp's real converter, our writer, and llama.cpp itself.

python -m benchmarks.gguf_families --converter PATH/convert_hf_to_gguf.py [FAMILY ...]

The converter knows a tokenizer by its behaviour, so every model borrows GPT-2's.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import quant

from .llama_cpp import run

# 24 tokens: llama-results fails unless their number is a multiple of four.
PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs for the hills, where nobody will find it."
SMALL = {
    "vocab_size": 50257,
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
FAMILIES = {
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


def convert(converter: Path, folder: Path, base: Path) -> None:
    run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", base)


def logits_of(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    results = path.with_suffix(".results")
    run("llama-results", "-m", path, "-p", PROMPT, "-o", results, "-t", 1, "-c", 256, "--fit", "off")
    tokens, logits = (torch.tensor(np.array(tensor.data)) for tensor in gguf.GGUFReader(results).tensors)
    return tokens.long()[None], logits.view(len(tokens), -1)


def judge(family: str, converter: Path, folder: Path) -> str:
    """llama.cpp's distance from the prepared model, as a share of the float model's. Near 0 is agreement."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder / "model")
    convert(converter, folder / "model", folder / "F16.gguf")

    batches = [{"input_ids": torch.randint(config.vocab_size, (2, 64))}]
    settings = {"check": False, "cache": False}
    outcome = quant.quantize(model, batches, folder / "ours.gguf", base=folder / "F16.gguf", **settings)
    quant.quantize(model, batches, folder / "checkpoint", plan=outcome.plan, **settings)
    prepared = quant.load(folder / "checkpoint", copy.deepcopy(model), batches[0])
    tokens, theirs = logits_of(outcome.path)
    with torch.no_grad():
        ours, in_float = prepared(tokens).logits[0], model(tokens).logits[0]
    share = (theirs - ours).norm(dim=1).median() / (in_float - ours).norm(dim=1).median()
    return "\n  ".join([f"{family:14}{share:.3f}", *outcome.warnings])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY")
    parser.add_argument("--converter", type=Path, required=True)
    options = parser.parse_args()
    for family in options.families:
        with tempfile.TemporaryDirectory() as folder:
            print(judge(family, options.converter, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
