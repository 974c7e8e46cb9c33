"""A detection task that takes minutes to learn: rectangles, ellipses and triangles, drawn over photographs.

A deep network with random weights amplifies any noise, so only a trained one shows what quantization costs.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

RECTANGLE, ELLIPSE, TRIANGLE = 1, 2, 3  # 0 is torchvision's background
BATCH = 8


class Scene(NamedTuple):
    image: Tensor
    boxes: Tensor  # corners, in pixels
    labels: Tensor


def scenes(photographs: Path, count: int, side: int, cell: int) -> list[Scene]:
    """The image is a grid of cells, and about every second cell holds a shape."""
    return [_scene(file, side, cell) for file in random.choices(sorted(photographs.iterdir()), k=count)]


def _scene(photograph: Path, side: int, cell: int) -> Scene:
    image = Image.open(photograph).convert("RGB").resize((side, side))
    draw, boxes, labels = ImageDraw.Draw(image), [], []
    cells = [(x, y) for x in range(0, side, cell) for y in range(0, side, cell)]
    for x, y in random.sample(cells, len(cells) // 2):
        width, height = (random.randint(cell * 2 // 5, cell * 9 // 10) for _ in range(2))
        left, top = x + random.randint(0, cell - width), y + random.randint(0, cell - height)
        right, bottom = left + width, top + height
        label = random.choice([RECTANGLE, ELLIPSE, TRIANGLE])
        colour = f"hsv({random.randrange(360)}, 100%, 100%)"
        if label == TRIANGLE:
            draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (draw.rectangle if label == RECTANGLE else draw.ellipse)((left, top, right, bottom), colour)
        boxes.append([left, top, right, bottom])
        labels.append(label)
    return Scene(to_tensor(image), torch.tensor(boxes, dtype=torch.float32), torch.tensor(labels))


def train(model: nn.Module, loss: Callable[[int], Tensor], steps: int, learning_rate: float) -> None:
    """`loss` draws that many scenes."""
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, steps, pct_start=0.15)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1  # the default would not catch up in so few steps
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss(BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        schedule.step()
