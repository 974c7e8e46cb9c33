"""Detectors on ONNX Runtime, after a short training on drawn shapes: how close is the file, and how fast?

python -m benchmarks.onnx_detectors --images DIR --work DIR CASE ...

`--images` has photographs in calib/ and eval/. `--work` keeps the trained weights for the next run.
`yolov8n` needs `ultralytics`, which is AGPL and no dependency: put it on PYTHONPATH for this run only.
"""

import argparse
import logging
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
import torchvision
from onnxruntime import quantization as theirs
from torch import Tensor, nn

import quant
from benchmarks.drawn_shapes import Scene, scenes, train
from quant.writers.onnx.files import export_float
from quant.writers.onnx.session import Session
from quant.writers.onnx.settings import Settings
from quant.writers.onnx.signature import Selection
from quant.writers.onnx.timing import relative_times

CALIBRATION_SHAPES, JUDGED_SHAPES = 128, 200


class Detector(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, list[Scene]], Tensor]
    steps: int
    cell: int  # it learns on images of two cells by two
    side: int  # of the images that the file takes
    learning_rate: float = 2e-3
    outputs: list[str] | None = None


def yolo() -> nn.Module:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolov8n.yaml", verbose=False)
    model.args = get_cfg()
    return model


def yolo_loss(model: nn.Module, batch: list[Scene]) -> Tensor:
    images, boxes, labels = zip(*batch, strict=True)
    targets = {
        "img": torch.stack(images),
        "cls": torch.cat(labels),
        "bboxes": torchvision.ops.box_convert(torch.cat(boxes), "xyxy", "cxcywh") / images[0].shape[-1],
        "batch_idx": torch.cat([torch.full_like(each, index) for index, each in enumerate(labels)]),
    }
    return model.loss(targets)[0].sum() / len(batch)


def torchvision_loss(model: nn.Module, batch: list[Scene]) -> Tensor:
    targets = [{"boxes": scene.boxes, "labels": scene.labels} for scene in batch]
    return sum(model([scene.image for scene in batch], targets).values())


untrained = partial(torchvision.models.get_model, weights_backbone=None)
ssdlite = partial(untrained, "ssdlite320_mobilenet_v3_large")
faster_rcnn = partial(untrained, "fasterrcnn_mobilenet_v3_large_320_fpn", box_batch_size_per_image=32)
retinanet = partial(untrained, "retinanet_resnet50_fpn", min_size=96, max_size=96, num_classes=4)
DETECTORS = {
    "yolov8n": Detector(yolo, yolo_loss, steps=800, cell=64, side=640, outputs=["output.0"]),
    "ssdlite": Detector(ssdlite, torchvision_loss, steps=250, cell=160, side=320),
    "faster-rcnn": Detector(faster_rcnn, torchvision_loss, steps=200, cell=160, side=320),
    "retinanet": Detector(retinanet, torchvision_loss, steps=300, cell=48, side=96, learning_rate=2e-4),
}


def trained(detector: Detector, photographs: Path, weights: Path) -> nn.Module:
    model = detector.build()
    if not weights.exists():
        draw = partial(scenes, photographs, side=2 * detector.cell, cell=detector.cell)
        train(model, lambda count: detector.loss(model, draw(count)), detector.steps, detector.learning_rate)
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    return model.eval()


def batches(detector: Detector, photographs: Path, shapes: int) -> list[Tensor]:
    count = shapes // ((detector.side // detector.cell) ** 2 // 2)
    return [scene.image[None] for scene in scenes(photographs, count, detector.side, detector.cell)]


def decoding_nodes(path: Path) -> list[str]:
    """Those that lead to no convolution with a bias. YOLO's fixed weighted sum has none."""
    needed, others = set(), []
    for node in reversed(onnx.load(path).graph.node):
        if (node.op_type == "Conv" and len(node.input) == 3) or needed.intersection(node.output):
            needed.update(node.input)
        else:
            others.append(node.name)
    return others


def quantize_their_way(source: Path, target: Path, calibration: list[Tensor], in_float: list[str]) -> None:
    """With the settings that are fastest and do not saturate."""
    [name] = Session(source).shapes

    class Reader(theirs.CalibrationDataReader):
        feeds = ({name: batch.numpy()} for batch in calibration)

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    settings = {"activation_type": theirs.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    theirs.quantize_static(source, target, Reader(), nodes_to_exclude=in_float, **settings)


def measure(name: str, images: Path, work: Path) -> None:
    detector = DETECTORS[name]
    model = trained(detector, images / "calib", work / f"{name}.pt")
    random.seed(1)
    calibration = batches(detector, images / "calib", CALIBRATION_SHAPES)
    unseen = batches(detector, images / "eval", JUDGED_SHAPES)
    routes = ["float", "ours", "theirs", "by-hand"] if name == "yolov8n" else ["float", "ours"]
    paths = {route: work / f"{name}-{route}.onnx" for route in routes}

    start = time.process_time()
    plan = quant.quantize(model, calibration, paths["ours"], outputs=detector.outputs, check=False).plan
    print(f"{plan.totals.quantized} of {plan.totals.layers} layers in 8 bits, in {time.process_time() - start:.0f} s")
    export_float(model, unseen[0], paths["float"], Settings(outputs=detector.outputs))
    if "theirs" in paths:
        quantize_their_way(paths["float"], paths["theirs"], calibration, [])
        quantize_their_way(paths["float"], paths["by-hand"], calibration, decoding_nodes(paths["float"]))

    sessions = [Session(path) for path in paths.values()]
    times = relative_times(sessions, [lambda session, image=image: session(image) for image in unseen], 40)
    reference = Selection(model, detector.outputs) if detector.outputs else model
    for (route, path), session, share in zip(paths.items(), sessions, times, strict=True):
        figures = quant.evaluate(reference, session, unseen).figures
        found = ", ".join(f"{label} {value:.3g}" for label, value in figures.items())
        print(f"{route:8}time {share:.3f}, {path.stat().st_size / 1e6:.1f} MB, {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=DETECTORS, metavar="CASE", help=f"of {', '.join(DETECTORS)}")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or training slows down severalfold
    logging.disable(logging.WARNING)
    for name in arguments.cases:
        print(f"\n{name}", flush=True)
        torch.manual_seed(0)
        random.seed(0)
        measure(name, arguments.images, arguments.work)


if __name__ == "__main__":
    main()
