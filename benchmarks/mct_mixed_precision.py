"""Model Compression Toolkit's mixed precision. `benchmarks.tuning` runs this with that toolkit's own Python.

Arguments: a timm model's hub id, a safetensors file with `calibration` and `evaluation` images, the average weight
bits, and a safetensors file to write the evaluation logits and the CPU seconds of the search and calibration to.
"""

import sys
import time

import model_compression_toolkit as mct
import timm
import torch
from safetensors.torch import load_file, save_file

BATCH = 16


def main(name: str, images_path: str, bits: str, output: str) -> None:
    torch.set_num_threads(1)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    images = load_file(images_path)
    weights = sum(weight.numel() for weight in model.parameters() if weight.ndim > 1)
    start = time.process_time()
    quantized, _ = mct.ptq.pytorch_post_training_quantization(
        model,
        lambda: ([batch] for batch in images["calibration"].split(BATCH)),
        target_resource_utilization=mct.core.ResourceUtilization(weights_memory=weights * float(bits) / 8),
    )
    seconds = time.process_time() - start
    with torch.no_grad():
        logits = torch.cat([quantized(batch) for batch in images["evaluation"].split(BATCH)])
    save_file({"logits": logits, "seconds": torch.tensor(seconds)}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
