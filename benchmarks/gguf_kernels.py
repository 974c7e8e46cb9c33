"""The time that llama.cpp takes with each of ggml's types, for the table in `quant/targets/llama_cpp.py`.

python -m benchmarks.gguf_kernels

llama.cpp's programs must be on the PATH, built for this CPU. The model is random, and nearly all of it is matrices.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np

from quant.targets.llama_cpp import TYPES

from .llama_cpp import run, times

BLOCKS, WIDTH, INNER, HEADS, VOCABULARY = 3, 2048, 5632, 16, 256
REFERENCE = "q4_0"


def write_model(path: Path) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(BLOCKS)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
    block |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    block |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(BLOCKS) for name, shape in block.items()}
    for name, shape in shapes.items():
        values = random.normal(0, 0.02, shape).astype(np.float16) if len(shape) > 1 else np.ones(shape, np.float32)
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.gguf") for name in (*TYPES, "float")}
        write_model(files["float"])
        for name in TYPES:
            run("llama-quantize", "--tensor-type", f"blk={name}", files["float"], files[name], "Q8_0")
        found = dict(zip(files, times(list(files.values()), prompt=128, generated=32), strict=True))
    print(f"{'':8}{'prompt':>8}{'generation':>12}")
    for name, (prompt, generation) in found.items():
        print(f"{name:8}{prompt / found[REFERENCE][0]:8.2f}{generation / found[REFERENCE][1]:12.2f}")


if __name__ == "__main__":
    main()
