"""The layouts in which detectors give their boxes, each read into one list per image."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .outputs import Outputs, leaf

_MIN_CANDIDATES = 16  # fewer rows in one tensor may look like boxes by chance


class Boxes(NamedTuple):
    corners: Tensor  # left, top, right and bottom of each
    scores: Tensor
    labels: Tensor

    def at(self, rows: Tensor) -> "Boxes":
        return Boxes(*(column[rows] for column in self))

    def best(self, count: int) -> "Boxes":
        return self.at(self.scores.topk(min(count, len(self.scores))).indices)


class BoxLayout(Protocol):
    @property
    def has_duplicates(self) -> bool:
        """Whether suppression is still to come."""

    def reads(self, name: str) -> bool: ...

    def images(self, outputs: Outputs) -> list[Boxes]: ...


@dataclass(frozen=True)
class Lists:
    """Boxes, scores and labels side by side, under these keys, after suppression. As torchvision's detectors give."""

    boxes: str
    scores: str
    labels: str | None
    siblings: frozenset[str]  # every key beside them: those rows are in no fixed order either
    has_duplicates = False

    def reads(self, name: str) -> bool:
        return leaf(name) in self.siblings

    def images(self, outputs: Outputs) -> list[Boxes]:
        images = []
        for parent in (name.removesuffix(self.boxes) for name in outputs if leaf(name) == self.boxes):
            corners, scores = outputs[parent + self.boxes].float(), outputs[parent + self.scores].float()
            labels = outputs[parent + self.labels] if self.labels else torch.zeros_like(scores)
            whole = Boxes(corners, scores, labels)
            images += [whole] if scores.dim() == 1 else [Boxes(*each) for each in zip(*whole, strict=True)]
        return images


@dataclass(frozen=True)
class Queries:
    """One box and one row of class scores for each query or anchor. As DETR gives."""

    boxes: str
    scores: str
    activation: str  # "softmax", whose last class is "no object", "sigmoid" or "none"
    are_corners: bool
    has_duplicates = True

    def reads(self, name: str) -> bool:
        return name in (self.boxes, self.scores)

    def images(self, outputs: Outputs) -> list[Boxes]:
        boxes, scores = outputs[self.boxes].float(), outputs[self.scores].float()
        if self.activation != "none":
            scores = scores.softmax(-1)[..., :-1] if self.activation == "softmax" else scores.sigmoid()
        corners = boxes if self.are_corners else _corners(boxes)
        return [Boxes(*each) for each in zip(corners, *scores.max(-1), strict=True)]


@dataclass(frozen=True)
class Table:
    """One tensor, whose columns are a box and then class scores, or a box, a score and a label. As YOLO gives."""

    name: str
    axis: int  # of the columns
    are_corners: bool
    has_labels: bool
    has_duplicates = True

    def reads(self, name: str) -> bool:
        return name == self.name

    def images(self, outputs: Outputs) -> list[Boxes]:
        table = outputs[self.name].float().movedim(self.axis, -1)
        corners = table[..., :4] if self.are_corners else _corners(table[..., :4])
        scores, labels = (table[..., 4], table[..., 5].round()) if self.has_labels else table[..., 4:].max(-1)
        return [Boxes(*each) for each in zip(corners, scores, labels, strict=True)]


def find_layout(outputs: Outputs, is_detector: bool) -> BoxLayout | None:
    """`is_detector` lets unnamed rows of four be boxes, as after suppression or on the user's word."""
    floats = {name: tensor.detach() for name, tensor in outputs.items() if tensor.is_floating_point()}
    for name, boxes in floats.items():
        if boxes.dim() in (2, 3) and boxes.shape[-1] == 4 and (is_detector or "box" in leaf(name)):
            parent = name.rpartition(".")[0]
            beside = {key: each for key, each in outputs.items() if key.rpartition(".")[0] == parent and key != name}
            if layout := _lists(name, boxes, beside) or _queries(name, boxes, beside):
                return layout
    tables = (_table(name, tensor, is_detector) for name, tensor in floats.items() if tensor.dim() == 3)
    return next(filter(None, tables), None)


def _lists(name: str, boxes: Tensor, beside: Outputs) -> Lists | None:
    columns = {leaf(key): tensor for key, tensor in beside.items() if tensor.shape == boxes.shape[:-1]}
    scores = next((key for key, each in columns.items() if each.is_floating_point() and _are_shares(each)), None)
    if scores is None or not _are_corners(boxes):
        return None
    labels = next((key for key, each in columns.items() if not each.is_floating_point()), None)
    return Lists(leaf(name), scores, labels, frozenset(map(leaf, [name, *beside])))


def _queries(name: str, boxes: Tensor, beside: Outputs) -> Queries | None:
    if boxes.dim() != 3 or not (_are_corners(boxes) or _have_sizes(boxes)):
        return None  # offsets from anchors that we cannot see
    for key, scores in beside.items():
        if scores.is_floating_point() and scores.dim() == 3 and scores.shape[:2] == boxes.shape[:2]:
            if _are_shares(scores):
                return Queries(name, key, "none", _are_corners(boxes))
            # Most queries find nothing, so a class for "no object" is the likeliest on average.
            has_background = scores.shape[-1] > 1 and scores.mean((0, 1)).argmax() == scores.shape[-1] - 1
            return Queries(name, key, "softmax" if has_background else "sigmoid", _are_corners(boxes))
    return None


def _table(name: str, tensor: Tensor, is_detector: bool) -> Table | None:
    for axis in (1, 2):
        table = tensor.movedim(axis, -1)
        if table.shape[2] < 5 or table.shape[1] < _MIN_CANDIDATES:
            continue
        boxes, rest = table[..., :4], table[..., 4:]
        has_labels = rest.shape[-1] == 2 and torch.equal(rest[..., 1], rest[..., 1].round())
        is_in_pixels = bool((boxes > 1).any())
        has_scores = _are_shares(rest[..., 0] if has_labels else rest)
        if has_scores and (is_detector or is_in_pixels) and (_are_corners(boxes) or _have_sizes(boxes)):
            return Table(name, axis, _are_corners(boxes), has_labels)
    return None


def _are_shares(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor.amin() >= 0 and tensor.amax() <= 1)


def _are_corners(boxes: Tensor) -> bool:
    return bool((boxes[..., 2:] >= boxes[..., :2]).all())


def _have_sizes(boxes: Tensor) -> bool:
    return bool((boxes[..., 2:] >= 0).all())


def _corners(boxes: Tensor) -> Tensor:
    """From centres and sizes."""
    centres, sizes = boxes.split(2, -1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def overlaps(some: Boxes, others: Boxes) -> Tensor:
    """The intersection over union of each pair, or 0 if their labels differ."""
    one, other = some.corners[:, None], others.corners[None]
    sides = torch.minimum(one[..., 2:], other[..., 2:]) - torch.maximum(one[..., :2], other[..., :2])
    shared = sides.clamp(min=0).prod(-1)
    areas = [(each[..., 2:] - each[..., :2]).prod(-1) for each in (one, other)]
    iou = torch.where((one == other).all(-1), 1, shared / (areas[0] + areas[1] - shared)).nan_to_num(0)
    return iou * (some.labels[:, None] == others.labels[None])
