"""SmolLM2 under `onnx-w4`, against ONNX Runtime's own 4-bit quantizer. All folders have the same graph, with a cache.

python -m benchmarks.onnx_w4 --data DIR --work DIR

A folder that is in the work folder already is measured as it is.
"""

import argparse
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import matmul_nbits_quantizer as theirs
from torch import Tensor

import quant
from quant.writers.onnx.decoding import Decoder
from quant.writers.onnx.files import export_float
from quant.writers.onnx.session import size_of
from quant.writers.onnx.settings import Settings
from quant.writers.onnx.timing import relative_times

from .prose_and_code import MODEL, Texts

IN_8_BITS = 4  # the accuracy level at which the kernel rounds its inputs, and is fastest
PROMPT, GENERATED, ROUNDS = 128, 32, 15


def write_float(texts: Texts, folder: Path) -> None:
    """Their quantizer takes only constant weights, so the runtime first folds the tied head's transpose."""
    export_float(
        texts.model, {"input_ids": texts.calibration[:1]}, plain := folder.with_name("plain"), Settings(as_folder=True)
    )
    folder.mkdir()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "model.onnx")
    onnxruntime.InferenceSession(plain / "model.onnx", options)
    shutil.rmtree(plain)


def write_theirs(source: Path, method: object, block: int, folder: Path) -> None:
    """With zero points. Only their default method takes an embedding, so it comes after any other."""
    model = onnx.load(source / "model.onnx")
    rest = theirs.DefaultWeightOnlyQuantConfig(block, False, IN_8_BITS, op_types_to_quantize=("MatMul", "Gather"))
    for each in filter(None, (method, rest)):
        quantizer = theirs.MatMulNBitsQuantizer(model, block_size=block, accuracy_level=IN_8_BITS, algo_config=each)
        quantizer.process()
        model = getattr(quantizer.model, "model", quantizer.model)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits" and all(each.name != "accuracy_level" for each in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("accuracy_level", IN_8_BITS))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")


def write_ours(texts: Texts, group_size: int, folder: Path) -> None:
    recipe = {"extends": "onnx-w4", "weights": {"group_size": group_size}}
    quant.quantize(MODEL, texts.calibration_file, folder, recipe, format="onnx", check=False)


def routes(texts: Texts, work: Path) -> dict[str, Callable[[Path], None]]:
    from_float = partial(write_theirs, work / "float")
    return {
        "float": partial(write_float, texts),
        "theirs, nearest, 32": partial(from_float, None, 32),
        "theirs, k_quant, 32": partial(from_float, theirs.KQuantWeightOnlyQuantConfig(), 32),
        "theirs, HQQ, 32": partial(from_float, theirs.HQQWeightOnlyQuantConfig(32), 32),
        "theirs, nearest, 64": partial(from_float, None, 64),
        "onnx-w4": partial(write_ours, texts, 32),
        "onnx-w4, 64": partial(write_ours, texts, 64),
    }


def as_model(decoder: Decoder) -> Callable[..., SimpleNamespace]:
    return lambda input_ids: SimpleNamespace(logits=decoder.start(input_ids=input_ids))


def times(decoders: list[Decoder], tokens: Tensor) -> list[list[float]]:
    """As shares of the first one's: to read a prompt, and to generate."""
    jobs = (
        lambda decoder: decoder.start(input_ids=tokens[:, :PROMPT]),
        lambda decoder: decoder.generate(GENERATED, input_ids=tokens[:, :1]),
    )
    return [relative_times(decoders, [job], ROUNDS) for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    arguments.work.mkdir(exist_ok=True)
    texts, decoders = Texts(arguments.data), {}
    for name, write in routes(texts, arguments.work).items():
        if not (folder := arguments.work / name).exists():
            write(folder)
        if name != "float":
            decoders[name] = Decoder(folder)
            print(f"| {name} | {size_of(folder) / 1e6:.1f} | {texts.kl(as_model(decoders[name]))} |", flush=True)
    for name, *shares in zip(decoders, *times(list(decoders.values()), texts.calibration[:1]), strict=True):
        print(f"| {name} | {' | '.join(f'{share:.2f}' for share in shares)} |")


if __name__ == "__main__":
    main()
