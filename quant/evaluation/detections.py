"""Detections, in any order: judged by how many are found again, and how far their boxes and scores moved."""

from collections import Counter
from dataclasses import dataclass
from math import nan, sqrt

import torch
from torch import Tensor

from .boxes import Boxes, BoxLayout, overlaps
from .judge import Finding, Judge, Sums, signed_sum, verdict_of
from .outputs import Outputs

CONFIDENT = 0.5
PLAUSIBLE = 0.25  # a counterpart's least score, so that a detection at the threshold is not lost by a hair
MIN_IOU = 0.5
MIN_MATCHED = 0.7
FEW_MATCHED = 0.9
_BEST = 100  # of an image's candidates, those that count in the damage
_MOST_KEPT = 1000  # and those that enter suppression
_SMALLEST_SIDE = 0.01  # of the largest coordinate


@dataclass
class Detections(Judge):
    """The damage is a smooth stand-in for lost detections.

    A box costs the squared change of its score, plus its score squared times its corners' squared shift in units of
    its size. It is compared with the nearest box of its class on the other side, and costs its score squared at most.
    """

    layout: BoxLayout
    metric = "box error"

    def reads(self, name: str) -> bool:
        return self.layout.reads(name)

    def weight(self, expected: Outputs) -> int:
        return len(self.layout.images(expected))

    def damage(self, found: Outputs, expected: Outputs) -> float:
        given, wanted = self.layout.images(found), self.layout.images(expected)
        if any(boxes.corners.isnan().any() or boxes.scores.isnan().any() for boxes in given):
            return nan
        costs = (_cost(one, other) + _cost(other, one) for one, other in zip(given, wanted, strict=True))
        return sum(costs) / 2 / (_mass(wanted) or _mass(given) or 1)

    def probe(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        images, parts = self.layout.images(outputs), []
        for image in images:
            best = image.best(_BEST)
            parts += [signed_sum(best.scores, generator), signed_sum(best.corners * _sensitivity(best), generator)]
        return torch.stack(parts).sum() * sqrt(2 / (_mass(images) or 1))

    def count(self, found: Outputs, expected: Outputs) -> Sums:
        from scipy.optimize import linear_sum_assignment

        sums: Counter[str] = Counter()
        for candidates in zip(self.layout.images(found), self.layout.images(expected), strict=True):
            given, wanted = map(self._plausible, candidates)
            confident = wanted.at(wanted.scores >= CONFIDENT)
            iou = overlaps(confident, given).cpu()
            iou = iou * (iou >= MIN_IOU)
            rows, columns = (torch.from_numpy(each) for each in linear_sum_assignment(iou.numpy(), maximize=True))
            is_match = iou[rows, columns] > 0
            rows, columns = rows[is_match], columns[is_match]
            has_original = (overlaps(given, wanted) >= MIN_IOU).any(1)
            sums.update(
                confident=len(confident.scores),
                matched=len(rows),
                invented=int(((given.scores >= CONFIDENT) & ~has_original).sum()),
                iou=float(iou[rows, columns].sum()),  # type: ignore[call-overload]
                shift=float((confident.scores[rows] - given.scores[columns]).abs().sum()),
            )
        return dict(sums)

    def conclude(self, damage: float, sums: Sums, errors: dict[str, float]) -> Finding:
        confident, matched, invented = (sums.get(key, 0) for key in ("confident", "matched", "invented"))
        if not confident:
            return Finding(
                "unknown",
                {"new detections": invented, self.metric: damage},
                [f"The float model finds nothing with a score of {CONFIDENT} or more. Give data in which it does."],
            )
        figures = {"matched": matched / confident, "detections": confident, "new detections": invented}
        if matched:
            figures |= {"IoU": sums["iou"] / matched, "score shift": sums["shift"] / matched}
        share = matched / (confident + invented)
        changed = f"{confident - matched:.0f} of {confident:.0f} detections are lost, and {invented:.0f} are new."
        return Finding(verdict_of(share >= MIN_MATCHED), figures, [changed] if share < FEW_MATCHED else [])

    def _plausible(self, candidates: Boxes) -> Boxes:
        boxes = candidates.at(candidates.scores >= PLAUSIBLE).best(_MOST_KEPT)
        if not self.layout.has_duplicates:
            return boxes
        hides = (overlaps(boxes, boxes) > MIN_IOU).triu(1)
        is_kept = torch.ones_like(boxes.scores, dtype=torch.bool)
        for row in range(len(is_kept)):
            if is_kept[row]:
                is_kept &= ~hides[row]
        return boxes.at(is_kept)


def _mass(images: list[Boxes]) -> float:
    return sum(float(image.best(_BEST).scores.detach().square().sum()) for image in images)


def _sensitivity(boxes: Boxes) -> Tensor:
    """For each corner: the box's score over its width or height."""
    corners = boxes.corners.detach()
    smallest = _SMALLEST_SIDE * (float(corners.abs().max()) if len(corners) else 0) or 1
    sides = (corners[:, 2:] - corners[:, :2]).clamp(min=smallest)
    return boxes.scores.detach()[:, None] / sides.repeat(1, 2)


def _cost(some: Boxes, others: Boxes) -> float:
    best = some.best(_BEST)
    shifts = (best.corners[:, None] - others.corners[None]) * _sensitivity(best)[:, None]
    costs = shifts.square().sum(-1) + (best.scores[:, None] - others.scores[None]).square()
    costs[best.labels[:, None] != others.labels[None]] = torch.inf
    lost = best.scores[:, None].square()
    return float(torch.cat([costs, lost], 1).amin(1).sum())
