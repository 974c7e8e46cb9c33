"""MLX folders of SmolLM2-135M, against mlx-lm's own quantizers at their sizes.

python -m benchmarks.mlx_folders --data DIR --work DIR [--bits 4 3]

A folder that is in the work folder already is not made again. On Linux, mlx-lm's GPTQ needs a fast BLAS in LD_PRELOAD.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_lm import convert, load
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import dequantize_model, load_model, save

import quant

from .prose_and_code import MODEL, Texts

GROUP_SIZE = 64
GPTQ_BITS = 4  # it has no 3


def by_gptq(texts: Texts, embedding_bits: int, folder: Path) -> None:
    model, tokenizer, config = load(MODEL, return_config=True)
    model.set_dtype(mx.float32)  # on a CPU, its fastest and most exact type
    windows = mx.array(texts.calibration.numpy())
    model, config["quantization"] = gptq_quantize(model, windows, GPTQ_BITS, GROUP_SIZE, embedding_bits, GROUP_SIZE)
    model.set_dtype(mx.bfloat16)
    save(folder, MODEL, model, tokenizer, config)


def in_torch(texts: Texts, folder: Path) -> torch.nn.Module:
    """With the weights that mlx-lm has loaded and unpacked, since it is too slow on a CPU to be run itself."""
    loaded, model = load_model(folder)[0], copy.deepcopy(texts.model)
    loaded.set_dtype(mx.float32)
    weights = dict(tree_flatten(dequantize_model(loaded).parameters()))
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(np.array(weights[name]))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    options = parser.parse_args()
    texts = Texts(options.data)
    options.work.mkdir(exist_ok=True)

    def report(name: str, make: Callable[[Path], object]) -> int:
        if not (folder := options.work / name).exists():
            make(folder)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        print(f"| {name} | {size / 1e6:.1f} | {texts.kl(in_torch(texts, folder))} |", flush=True)
        return size

    print("| Folder | MB | KL, WikiText | KL, code |\n|---|---|---|---|")
    ours = partial(quant.quantize, MODEL, texts.calibration_file, format="mlx", check=False)
    for bits in options.bits:
        size = report(f"convert-{bits}", partial(convert, MODEL, quantize=True, q_bits=bits, q_group_size=GROUP_SIZE))
        report(f"quantplan-{bits}", partial(ours, size=size))
        report(f"quantplan-{bits}-quick", partial(ours, size=size, quick=True))
        if bits == GPTQ_BITS:
            for embedding_bits in (GPTQ_BITS, 6):  # for the same size, and its default
                report(f"gptq-{bits}-embedding-{embedding_bits}", partial(by_gptq, texts, embedding_bits))


if __name__ == "__main__":
    main()
