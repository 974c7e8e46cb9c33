"""Settings of a model that mlx-lm does not follow. A run on a few tokens would not show them."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from . import runtime
from .config import Settings


class Departure(NamedTuple):
    warning: str
    after: int  # tokens, up to which it computes what transformers does


def departures(settings: Settings) -> Iterator[Departure]:
    text = settings.get("text_config") or settings
    if (text.get("rope_parameters") or {}).get("rope_type") == "longrope":
        yield Departure("mlx-lm takes longrope's factors for long text on short text too, unlike transformers.", 0)
    window, kinds = text.get("sliding_window") or 0, text.get("layer_types")
    is_used = 0 < window < (text.get("max_position_embeddings") or inf) and (not kinds or "sliding_attention" in kinds)
    # Without it to ask: its models that keep a window read from `layer_types` where they do.
    if is_used and not (runtime.keeps_a_window(settings) if runtime.is_installed() else kinds):
        yield Departure(
            f"mlx-lm ignores this model's sliding window, so past {window:,} tokens it runs another model.", window
        )
