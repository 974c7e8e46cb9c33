"""What recipes and plans say about transforms."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from analyzer.errors import suggest

from .specs import Schema

BUILT_IN = ("fold_batchnorm", "merge_linears", "fuse_bias", "div_to_mul", "smooth", "to_nhwc")


def _built_in(name: str) -> str:
    if name not in BUILT_IN:
        raise ValueError(f"unknown transform.{suggest(name, BUILT_IN)}")
    return name


class TransformRecord(Schema):
    """One transform with its options. A plan also has the edits that it came to for one model."""

    name: Annotated[str, AfterValidator(_built_in)]
    alpha: Annotated[float, Field(ge=0, le=1)] | None = None  # how much of the range `smooth` moves into weights
    only: list[str] | None = None  # globs: just the edits that touch such a module or layer
    edits: list[list[str]] | None = None  # for each edit, what it touches; None means every edit that applies

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, data: Any) -> Any:
        """`smooth` and `smooth: {alpha: 0.8}`."""
        if isinstance(data, str):
            return {"name": data}
        if isinstance(data, dict) and len(data) == 1 and "name" not in data:
            ((name, options),) = data.items()
            if isinstance(options, dict | None):
                return {"name": name, **(options or {})}
        return data

    @model_validator(mode="after")
    def _options_fit(self) -> "TransformRecord":
        if self.alpha is not None and self.name != "smooth":
            raise ValueError(f"`alpha` is an option of smooth. Remove it from {self.name}")
        return self


TransformRequest = TransformRecord


class Smoothing(Schema):
    """Dividing the producer's output channels and multiplying the consumers' inputs changes nothing."""

    producer: str
    consumers: list[str]
    aligned: bool = True  # False where channels are sliced or repeated on the way, as from a fused q/k/v
