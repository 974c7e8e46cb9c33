"""Whether a prepared ResNet-18 is safe to train, and what a short run gains at 4 bits.

python -m benchmarks.training --data DIR [safety] [onnx] [int4]
"""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

import quant
from quant.writers.onnx.session import Session

from .protocol import CROP, Task, load_task, mean_kl, start

IMAGES, STEPS, BATCH, RATE = 128, 192, 8, 5e-4
OPTIMIZERS = {
    "SGD at 1e-4": partial(torch.optim.SGD, lr=1e-4, momentum=0.9),
    "Adam at 1e-4": partial(torch.optim.Adam, lr=1e-4),
}
FOUR_BITS = {
    "onnx": {"extends": "onnx-cnn", "weights": {"bits": 4}},
    "int4": {"extends": "int4", "weights": {"rounding": "gptq"}},
}


class Bench:
    def __init__(self, task: Task) -> None:
        self.task, self.model, self.images = task, task.source.model, torch.cat(task.calibration)
        self.reference = task.logits(self.model)

    def row(self, name: str, logits: list[Tensor]) -> None:
        score = self.task.score(logits)
        agreement = score.agreement(self.task.score(self.reference))
        print(
            f"| {name} | {score.quality:.1f} | {agreement:.1f}% | {mean_kl(self.reference, logits):.4f} |", flush=True
        )

    def calibrated(self, recipe: object) -> nn.Module:
        example = self.task.calibration[0]
        prepared = quant.prepare(self.model, quant.make_plan(self.model, example, recipe), example)
        quant.calibrate(prepared, self.task.calibration)
        return prepared

    def safety(self) -> None:
        """Four steps on the float model's own answers as labels."""
        calibrated, labels = self.calibrated("onnx-cnn"), self.model(self.images[: 4 * BATCH]).argmax(1)
        self.row("onnx-cnn", self.task.simulated_logits(calibrated))
        for name, make in OPTIMIZERS.items():
            prepared = copy.deepcopy(calibrated).train()
            optimizer = make(prepared.parameters())
            for images, wanted in zip(self.images.split(BATCH), labels.split(BATCH), strict=False):
                step(optimizer, functional.cross_entropy(prepared(images), wanted))
            self.row(f"after four steps of {name}", self.task.simulated_logits(prepared.eval()))

    def gain(self, name: str) -> None:
        """It learns the float model's outputs on mixed crops of the images that calibrated it, as the guide has it."""
        prepared = self.calibrated(FOUR_BITS[name])
        logits: Callable[[nn.Module], list[Tensor]] = self.of_the_file if name == "onnx" else self.task.simulated_logits
        self.row(f"{name}, calibrated", logits(prepared))
        crop = v2.RandomResizedCrop(CROP, (0.3, 1))
        optimizer = torch.optim.Adam(prepared.parameters(), RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for _ in range(STEPS):
            one, other = (torch.stack([*map(crop, self.images[torch.randint(IMAGES, (BATCH,))])]) for _ in range(2))
            images = one.lerp(other, 0.6 * torch.rand(BATCH, 1, 1, 1))
            with torch.no_grad():
                wanted = self.model(images).softmax(1)
            step(optimizer, functional.cross_entropy(prepared(images), wanted))
            schedule.step()
        self.row(f"{name}, trained", logits(prepared))

    def of_the_file(self, prepared: nn.Module) -> list[Tensor]:
        with tempfile.TemporaryDirectory() as folder:
            quant.save(prepared, saved := Path(folder, "trained"))
            example, path = self.task.calibration[0], Path(folder, "model.onnx")
            quant.quantize(self.model, None, path, plan=saved, example=example, check=False)
            return self.task.logits(Session(path))


def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main() -> None:
    arguments = start(__doc__)
    bench = Bench(load_task("resnet18", arguments.data, IMAGES))
    bench.row("float", bench.reference)
    for name in arguments.parts or ["safety", *FOUR_BITS]:
        torch.manual_seed(0)
        bench.safety() if name == "safety" else bench.gain(name)


if __name__ == "__main__":
    main()
