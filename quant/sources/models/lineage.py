"""Where a model comes from, as far as that may be published: never a path on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from analyzer import QuantplanError
from analyzer.errors import brief

from ...files import read_text
from ...outputs.declarations import CARD
from .repository import ADAPTER_CONFIG, CONFIGS, Repository
from .source import Source

HUB = "https://huggingface.co"

_MAX_CARD_BYTES = 2**24
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WORD = re.compile(r"\w[\w .+-]*")
_FILE = re.compile(r"\w[\w.-]*")
_LINK = re.compile(rf"https?://\S+|{_FILE.pattern}")
_LICENCE = {"license": _WORD, "license_name": _WORD, "license_link": _LINK}
_USE = {"language": _WORD, "pipeline_tag": _WORD}


@dataclass(frozen=True)
class Lineage:
    name: str
    base_model: str | None  # the nearest model on the hub that it comes from
    relation: str | None  # to that, as the hub calls it. None for a model in memory, which may have been trained.
    inherited: dict[str, Any]  # of the front matter: the licence, the languages and the task
    faults: list[str]

    def front_matter(self, **more: object) -> str:
        keys = {"base_model": self.base_model, "base_model_relation": self.relation, **self.inherited, **more}
        keys = {key: value for key, value in keys.items() if value}
        return f"---\n{yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)}---\n"


def lineage_of(source: Source) -> Lineage:
    """An adapter's card wins over its base's."""
    cards, on_hub, faults = [], [], []
    for repository in source.repositories:
        try:
            if not os.path.isdir(repository.name) and any(map(repository.find, (*CONFIGS, ADAPTER_CONFIG))):
                on_hub.append(repository.name)
            cards.append(_front_matter(repository))
        except (QuantplanError, yaml.YAMLError, RecursionError) as error:
            faults.append(f"Cannot read the licence of {repository.name} ({brief(error)}). Add it to the card.")
    named = (_given(card, {"base_model": _HUB_ID}).get("base_model") for card in cards)
    parents = [name for name in named if isinstance(name, str) and _was_downloaded(name)]
    licence, use = (next(filter(None, (_given(card, keys) for card in cards)), {}) for keys in (_LICENCE, _USE))
    base_model, relation = next(iter(on_hub + parents), None), None
    if base_model and source.name == source.repositories[0].name:
        relation = "quantized" if source.name == base_model and not source.has_own_weights else "finetune"
    return Lineage(_name(source), base_model, relation, licence | use, faults)


def _was_downloaded(name: str) -> bool:
    """Nothing else tells an id from a path such as outputs/run-7, short of sending that to the hub."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir()


def _name(source: Source) -> str:
    if source.repositories:
        return Path(os.path.abspath(source.repositories[0].name)).name or type(source.model).__name__
    library, _, name = source.name.partition(":")
    return Path(name).name if library in ("timm", "torchvision") else type(source.model).__name__


def _front_matter(repository: Repository) -> dict[str, Any]:
    path = repository.find(CARD)
    found = _FRONT_MATTER.match(read_text(path, _MAX_CARD_BYTES)) if path else None
    keys = yaml.load(found[1], yaml.BaseLoader) if found else None  # only texts, so the language `no` stays one
    if not isinstance(keys, dict):
        return {}
    if _FILE.fullmatch(link := str(keys.get("license_link", ""))) and not os.path.isdir(repository.name):
        keys["license_link"] = f"{HUB}/{repository.name}/blob/main/{link}"  # a single file has nothing beside it
    return keys


def _given(card: dict[str, Any], forms: dict[str, re.Pattern[str]]) -> dict[str, Any]:
    """Those of its keys that have a text of the right form, or a list of such."""
    given = {}
    for key, form in forms.items():
        texts = card[key] if isinstance(card.get(key), list) else [card.get(key)]
        if texts := [text for text in texts if isinstance(text, str) and form.fullmatch(text)]:
            given[key] = texts if len(texts) > 1 else texts[0]
    return given
