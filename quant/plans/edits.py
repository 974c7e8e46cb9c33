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
    cache: bool | None = None  # whether `smooth` may rescale a cache that the model returns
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
        if self.options and self.name != "smooth":
            raise ValueError(f"`{next(iter(self.options))}` is an option of smooth. Remove it from {self.name}")
        return self

    @property
    def options(self) -> dict[str, Any]:
        options = self.model_dump(include={"alpha", "cache"}, exclude_none=True)
        return {"cache": True, **options} if self.name == "smooth" and self.edits else options  # they were chosen


class Smoothing(Schema):
    """Dividing the producer's output channels and multiplying the consumers' inputs changes nothing."""

    producer: str
    consumers: list[str]
    offset: float = 0.0  # the producer multiplies by `offset + weight`
    module: str = ""  # the producer's class, where it has an offset
    # False unless the producer's `weight` and `bias` meet the consumers' columns one to one.
    aligned: bool = True
