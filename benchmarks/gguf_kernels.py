"""The time that llama.cpp takes with each of ggml's types, for the table in `quant/targets/llama_cpp.py`.

python -m benchmarks.gguf_kernels

llama.cpp's programs must be on the PATH, built for this CPU. The model is random, and nearly all of it is matrices.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

from quant.formats.ggml.types import mxfp4_blocks
from quant.formats.layout import Layout
from quant.formats.tensor import round_to_nearest
from quant.plans.specs import WeightSpec
from quant.targets.llama_cpp import TYPES

from .llama_cpp import times

BLOCKS, WIDTH, INNER, HEADS, VOCABULARY = 3, 2048, 5632, 16, 256
ROWS, REFERENCE = 64, "q4_0"


def random_blocks(kind: str, height: int, width: int) -> np.ndarray:
    """The rows repeat, which makes no kernel faster."""
    rows = round_to_nearest(0.02 * torch.randn(ROWS, width), WeightSpec(format=kind), Layout((ROWS, width), (1,)))
    blocks = mxfp4_blocks(rows.codes, rows.scales) if kind == "mxfp4" else rows.pack()["blocks"]
    return blocks.repeat(height // ROWS, 1).numpy()


def write_model(path: Path, kind: str) -> None:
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
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        elif kind == "float" or not name.startswith("blk"):
            writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, shape).astype(np.float16))
        else:
            writer.add_tensor(
                f"{name}.weight", random_blocks(kind, *shape), raw_dtype=gguf.GGMLQuantizationType[kind.upper()]
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.gguf") for name in (*TYPES, "float")}
        for name, path in files.items():
            write_model(path, name)
        found = dict(zip(files, times(list(files.values()), prompt=128, generated=32), strict=True))
    print(f"{'':8}{'prompt':>8}{'generation':>12}")
    for name, (prompt, generation) in found.items():
        print(f"{name:8}{prompt / found[REFERENCE][0]:8.2f}{generation / found[REFERENCE][1]:12.2f}")


if __name__ == "__main__":
    main()
