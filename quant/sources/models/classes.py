"""Which of a classifier's outputs each label stands for."""

from collections.abc import Collection

from analyzer import QuantplanError
from analyzer.errors import listed

from ...extras import require
from .source import Source


def readings(labels: Collection[str], source: Source, count: int) -> list[dict[str, int]]:
    """Each way in which the labels may stand for the model's `count` classes, the likeliest first."""
    known = _names_of(source)
    if all(_plain(label) in known for label in labels):
        return [{label: known[_plain(label)] for label in labels}]
    are_numbers, found = all(label.isdecimal() for label in labels), []
    if are_numbers and max(map(int, labels)) < count:
        found.append({label: int(label) for label in labels})
    if len(labels) == count:  # torchvision's ImageFolder sorts numbers as text
        orders = [sorted(labels, key=int), sorted(labels)] if are_numbers else [sorted(labels)]
        found += [{label: number for number, label in enumerate(order)} for order in orders]
    if found:
        return found
    unknown = sorted(label[:40] for label in labels if _plain(label) not in known)
    own = f", or the model's own names, such as {listed(known, 2)}" if known else ""
    raise QuantplanError(
        f"Cannot tell which of the model's {count:,} classes is meant by {listed(unknown, 3)}. "
        f"Label the samples with numbers from 0 to {count - 1}{own}."
    )


def is_evident(reading: dict[str, int], source: Source) -> bool:
    """Whether each label names or numbers its class."""
    known = _names_of(source)
    return all(label == str(number) or known.get(_plain(label)) == number for label, number in reading.items())


def _names_of(source: Source) -> dict[str, int]:
    """Without those that several classes have, as ImageNet's two cranes do."""
    numbers: dict[str, set[int]] = {}
    for number, text in _published_names(source):
        for name in (text, *text.split(",")):
            numbers.setdefault(_plain(name), set()).add(number)
    return {name: each.pop() for name, each in numbers.items() if len(each) == 1}


def _published_names(source: Source) -> list[tuple[int, str]]:
    model = source.model
    if names := getattr(getattr(model, "config", None), "id2label", None):
        return [(int(number), str(name)) for number, name in names.items()]
    if source.has_own_weights:
        return []
    if source.library == "torchvision":
        weights = require("torchvision.models", "torchvision").get_model_weights(source.name.partition(":")[2])
        return list(enumerate(weights.DEFAULT.meta.get("categories", ())))
    if not isinstance(settings := getattr(model, "pretrained_cfg", None), dict):
        return []
    if names := settings.get("label_names"):
        return list(enumerate(map(str, names)))
    data = require("timm.data", "timm")
    if not (subset := data.infer_imagenet_subset(model)):
        return []
    imagenet = data.ImageNetInfo(subset)
    return [*enumerate(imagenet.label_names()), *enumerate(imagenet.label_descriptions())]


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()
