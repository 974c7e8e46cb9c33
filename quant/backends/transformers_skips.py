"""The skip list of transformers, which stands in front of both bitsandbytes and torchao."""

import re
from collections.abc import Iterable

from .patterns import Matcher, Syntax, matching, tamed
from .replay import CheckedModel, Replay

_BOUNDARY = r"(?:(?<=\.)|(?=\.|$))"


def _matcher(text: str) -> Matcher:
    """A regular expression from the start up to a dot, or any raw suffix."""
    suffix = re.escape(text)
    before = ".*" if text.startswith((".", "_")) else r".*\."
    return Matcher(f"(?:{text}){_BOUNDARY}|.*{suffix}$", f"(?:{tamed(text)}){_BOUNDARY}|{before}{suffix}$")


def skipped_by(text: str, names: Iterable[str], ending: str = "") -> list[str]:
    return matching(str(_matcher(text).takes), names, ending)


def skips(found: Replay, subject: CheckedModel, key: str, entries: list[str] | None, ending: str = "") -> set[str]:
    """The parts that transformers leaves alone, given the list under `key`."""
    implied = list(getattr(subject.model, "_keep_in_fp32_modules", None) or [])
    if entries is None:
        implied += _default_list(subject)
    found.spared = {name for text in implied for name in skipped_by(text, found.parts, ending)}
    found.how_to_skip = f"A list of your own replaces the default one, so name it in {key}"
    return found.spared | found.match_all(entries or [], (key,), Syntax(_matcher, "", ending))


def _default_list(subject: CheckedModel) -> list[str]:
    """Tied weights, the output embedding and the last parameter. If that is a bias, it protects nothing."""
    model = subject.model
    tied = getattr(model, "all_tied_weights_keys", {})
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    names = [*tied, *tied.values(), *list(dict(model.named_parameters()))[-1:]]
    names += [name for name, module in model.named_modules() if module is head]
    return [name.removesuffix(".weight") for name in names]
