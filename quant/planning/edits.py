"""What recipes and plans say about transforms."""

from .specs import Schema

TransformRequest = str


class TransformRecord(Schema):
    """One transform, resolved for one model."""

    name: str
    edits: list[list[str]] = []  # for each edit, the modules that it touches


class Smoothing(Schema):
    """Dividing the producer's output channels and multiplying the consumers' inputs changes nothing."""

    producer: str
    consumers: list[str]
