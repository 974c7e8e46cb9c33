"""`check`: reads a file, replays it on a model and judges the result."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from analyzer import Opaque, QuantplanError
from analyzer.errors import brief

from ..files import PathLike, read_text
from ..planning.planner import examined
from ..plans.document import MAX_BYTES, Document, parse_document
from ..plans.edits import TransformRecord
from ..plans.plan import Plan, plan_from
from ..plans.recipe import Recipe, built_in_recipes, load_recipe
from .checks import findings_of, warnings_of
from .own_files import replay_plan, replay_recipe
from .replay import CheckedModel, Finding, Replay, inside
from .toolkits import NAMES, toolkit_named

if TYPE_CHECKING:
    from torch import nn

Checked = PathLike | Mapping[str, Any] | Plan


class Verdict(NamedTuple):
    findings: list[Finding]
    warnings: list[str]  # such as the layers that could not be judged


class ReadFile(NamedTuple):
    """A file that has been read, and waits for its model."""

    replay: Callable[[CheckedModel], Replay]
    transforms: Sequence[TransformRecord] = ()  # our own files describe the model after these

    def judge(
        self, model: "nn.Module", example: Any, frontend: str, to_inputs: Any = None, opaque: Sequence[Opaque] = ()
    ) -> Verdict:
        from analyzer.capture.isolation import unwrap

        with examined(model, example, self.transforms, frontend, to_inputs=to_inputs, opaque=opaque) as (facts, _):
            subject = CheckedModel(unwrap(model), facts)
            found = self.replay(subject)
            return Verdict(findings_of(found, subject), warnings_of(found, subject))


def check(
    model: "nn.Module",
    example: Any,
    file: Checked,
    toolkit: str | None = None,
    frontend: str = "auto",
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> list[Finding]:
    """What would go wrong if this model were quantized by `file`. The model needs no weights.

    `file` is a plan, a recipe or a toolkit's file, by path or as loaded data. Its keys tell which, or `toolkit` does.
    Layers that could not be judged are named in a warning.
    """
    verdict = read(file, toolkit).judge(model, example, frontend, to_inputs, opaque)
    for text in verdict.warnings:
        warnings.warn(text, stacklevel=2)
    return verdict.findings


def read(file: Checked, toolkit: str | None) -> ReadFile:
    """Reads the file and works out its kind, so that a bad one is refused before a model is loaded."""
    chosen = toolkit_named(toolkit) if toolkit else None
    document = _document(file)
    if "model_type" in document.data or "quantization_config" in document.data:
        document = _quantization_config(document)
    data = document.data
    if chosen:
        if not chosen.recognises(data):
            raise QuantplanError(f"{document.name} has none of {toolkit}'s keys. Check the file, or name no toolkit.")
        return ReadFile(partial(chosen.replay, document))
    if str(data.get("format")).startswith("quantplan/"):
        plan = plan_from(document)
        return ReadFile(partial(replay_plan, document, plan), plan.transforms)
    if "quant_method" not in data and not data.keys().isdisjoint(Recipe.model_fields):
        built_in = Path(document.name).resolve() in built_in_recipes().values()
        recipe = load_recipe(data if isinstance(file, Mapping) else document.name)
        return ReadFile(partial(replay_recipe, document, recipe, built_in=built_in), recipe.transforms)
    for name in NAMES:
        if toolkit_named(name).recognises(data):
            return ReadFile(partial(toolkit_named(name).replay, document))
    what = f"is for {data['quant_method']!r:.40}" if "quant_method" in data else "is of no kind that is known"
    raise QuantplanError(f"{document.name} {what}. Give a plan, a recipe, or a file for one of: {', '.join(NAMES)}.")


def _document(file: Checked) -> Document:
    if isinstance(file, Plan):
        return Document("plan", parse_document(file.to_yaml(), "plan").data)
    if isinstance(file, Mapping):
        return Document("settings", dict(file))
    path = built_in_recipes().get(str(file), Path(file))
    path = path / "config.json" if path.is_dir() else path
    text = read_text(path, MAX_BYTES)
    try:
        return parse_document(text, str(path))
    except QuantplanError as fault:
        if not text.lstrip().startswith("{") or "not valid YAML" not in str(fault):
            raise
    # The YAML reader keeps line numbers, but some JSON is not YAML.
    try:
        return Document(str(path), json.loads(text))
    except (ValueError, RecursionError) as error:
        raise QuantplanError(f"{path} is not valid JSON ({brief(error)}). Correct it.") from None


def _quantization_config(config: Document) -> Document:
    for keys in (("quantization_config",), ("text_config", "quantization_config"), ("compression_config",)):
        if (found := inside(config, *keys)).data:
            return found
    raise QuantplanError(f"{config.name} has no quantization_config. Give the file that says what to quantize.")
