"""Trained ResNet-18 under the targets for TensorRT and for Qualcomm's NPU, and which networks the latter takes whole.

python -m benchmarks.onnx_accelerators --data DIR [resnet18] [networks]
"""

import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
from torchvision import models

import quant
from quant.writers.onnx.npu import on_npu
from quant.writers.onnx.session import Session
from quant.writers.onnx.signature import Selection

from .protocol import Task, load_task, mean_kl, start

ROUTES = {
    "onnx-tensorrt": ("onnx-tensorrt", None, lambda path: nullcontext(Session(path))),
    "onnx-qnn": ("onnx-qnn", None, on_npu),
    "onnx-qnn, tuned": ("onnx-qnn", 0.25, on_npu),
}
DETECTOR = {"weights_backbone": None, "num_classes": 4}
NETWORKS = {
    "MobileNetV2": (models.mobilenet_v2, None),
    "MobileNetV3-small": (models.mobilenet_v3_small, None),
    "EfficientNet-B0": (models.efficientnet_b0, None),
    "SSDlite": (lambda: models.detection.ssdlite320_mobilenet_v3_large(**DETECTOR), ["head"]),
    "RetinaNet": (lambda: models.detection.retinanet_resnet50_fpn(**DETECTOR, min_size=128, max_size=128), ["head"]),
}


def resnet18(task: Task, folder: Path) -> None:
    model, path = task.source.model, folder / "model.onnx"
    reference = task.logits(model)
    in_float = task.score(reference)
    print(f"| float | {in_float.quality:.1f} |")
    for name, (recipe, share, opened) in ROUTES.items():
        outcome = quant.quantize(model, task.calibration, path, recipe, float_macs=share, check=False, cache=False)
        with opened(path) as session:
            logits = task.logits(session)
        score, wide = task.score(logits), sum(layer.is_wide for layer in outcome.plan.layers.values())
        print(
            f"| {name} | {score.quality:.1f} | {score.agreement(in_float):.1f}% | {mean_kl(reference, logits):.4f} | "
            f"{wide} | {outcome.size / 1e6:.1f} |",
            flush=True,
        )


def networks(task: Task, folder: Path) -> None:
    """They have random weights. Their norms first see the images, so that no activation fades away."""
    images = torch.cat(task.calibration[:8])
    for name, (build, outputs) in NETWORKS.items():
        torch.manual_seed(0)
        model = build().eval()
        batches = [([each.sigmoid()],) if outputs else each[None] for each in images]
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.train().momentum = None
        with torch.no_grad():
            model(list(images.sigmoid()) if outputs else images)
        outcome = quant.quantize(model.eval(), batches, folder / "model.onnx", "onnx-qnn", outputs=outputs, check=False)
        on_cpu = quant.evaluate(Selection(model, outputs), Session(outcome.path), batches, "error")
        with on_npu(outcome.path) as session:
            found = quant.evaluate(Selection(model, outputs), session, batches, "error")
        errors = (f"{max(each.errors.values()):.1%}" for each in (on_cpu, found))
        chip = "newer" if session.needs_newer_chip else "any"
        print(name, outcome.plan.totals.quantized, session.fallbacks.total(), chip, *errors, sep=" | ")


def main() -> None:
    parts = {"resnet18": resnet18, "networks": networks}
    arguments = start(__doc__)
    warnings.simplefilter("ignore")
    task = load_task("resnet18", arguments.data)
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](task, Path(folder))


if __name__ == "__main__":
    main()
