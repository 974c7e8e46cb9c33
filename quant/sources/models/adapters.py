"""A saved LoRA adapter and its base, as the one model that they make."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import listed

from ...execution.weight_store import Read, reader_of
from . import hub
from .checkpoints import read_weights
from .lora import Update, check_kind, updates_in
from .merging import Change, merge
from .repository import ADAPTER_CONFIG, Repository, read_json
from .saved_layout import SavedLayout
from .saved_names import conversions
from .shards import InMemory, SavedTensors
from .source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# Of an adapter's own config.json, these describe its tensors or its training. The base is built with the base's.
_OF_THE_BASE = (
    "vocab_size", "id2label", "label2id", "num_labels", "tie_word_embeddings", "architectures", "dtype", "torch_dtype",
    "quantization_config", "use_cache",
)  # fmt: skip


def load_adapter(repository: Repository, with_weights: bool, lazy: bool) -> Source:
    settings = read_json(repository.require(ADAPTER_CONFIG))
    check_kind(repository.name, settings)
    saved, base = _saved_tensors(repository), _base_of(repository, settings, with_weights)
    source = _load_base(repository, base, settings, with_weights)
    with repository.loading("peft", ADAPTER_CONFIG):
        updates = updates_in(saved, settings, source.model)
    if not updates:
        raise QuantplanError(f"The adapter {repository.name} holds no tensors. Save it again.")
    changes, shapes = _placed(updates, source, f"The adapter {repository.name} does not fit {base.name}")
    _adopt_settings(source.model, repository, shapes)
    merge(source, changes, shapes, lazy)
    source.missing = [name for name in source.missing if name not in shapes]
    source.name, source.repositories = repository.name, tuple(dict.fromkeys((repository, base)))
    source.notes.append(
        f"Merging the adapter in {repository.name} into the weights beside it. If those have it already, remove "
        f"{ADAPTER_CONFIG}."
        if base is repository
        else f"Merging the adapter {repository.name} into {base.name}."
    )
    return source


def _saved_tensors(repository: Repository) -> SavedTensors:
    paths = repository.weight_files("adapter_model.safetensors")
    if not paths and repository.allow_pickle:
        paths = repository.weight_files("adapter_model.bin")
    if not paths:
        repository.check_reachable("adapter_model.safetensors")
        cure = "Copy it again." if repository.allow_pickle else "To read adapter_model.bin, add --allow-pickle."
        raise QuantplanError(f"The adapter {repository.name} has no adapter_model.safetensors. {cure}")
    return read_weights(paths, allow_pickle=False)


def _base_of(adapter: Repository, settings: Mapping[str, Any], with_weights: bool) -> Repository:
    """Weights beside the adapter win over the base that it names, as in transformers."""
    names = ("model.safetensors", "pytorch_model.bin")
    if adapter.find("config.json") and (not with_weights or any(map(adapter.weight_files, names))):
        return adapter
    if not (name := settings.get("base_model_name_or_path")):
        raise QuantplanError(f"The adapter {adapter.name} names no base. Set base_model_name_or_path in its config.")
    return replace(adapter, name=str(name), revision=settings.get("revision"))


def _load_base(adapter: Repository, base: Repository, settings: Mapping[str, Any], with_weights: bool) -> Source:
    trained_as = (settings.get("auto_mapping") or {}).get("base_model_class")
    trained_as = trained_as or _TASKS.get(settings.get("task_type", ""))
    try:
        if base is not adapter and base.find(ADAPTER_CONFIG):
            raise QuantplanError("It is an adapter too: merge that one with peft's merge_and_unload(), and save it.")
        with base.loading("transformers"):
            own = adapter.find("config.json")
            as_trained = _as_trained(read_json(own), hub.read_config(base)) if own else None
            config = hub.config_of(base, trained_as, as_trained)
        if with_weights:
            return hub.with_weights(base, lazy=True, config=config)
        return Source(base.name, "transformers", hub.from_config(base, "meta", config), weights="none")
    except QuantplanError as error:
        if base is adapter:
            raise
        raise QuantplanError(
            f"The adapter {adapter.name} is for {base.name}, which does not load. {error} "
            f"To name another base, set base_model_name_or_path in {ADAPTER_CONFIG}."
        ) from error


def _as_trained(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Training may have changed settings, such as how positions are scaled."""
    if own.get("model_type") != base.get("model_type"):  # it was trained on a part of the base
        return dict(base)
    settings = {key: value for key, value in own.items() if key not in _OF_THE_BASE}
    if "text_config" in own and "text_config" in base:
        settings["text_config"] = _as_trained(own["text_config"], base["text_config"])
    return settings | {key: base[key] for key in _OF_THE_BASE if key in base}


def _placed(
    updates: Mapping[str, Update], source: Source, misfit: str
) -> tuple[dict[str, Change], dict[str, torch.Size]]:
    """The change of each of the model's tensors, and the shapes of those that are replaced."""
    model = source.model
    own, layout = model.state_dict(), SavedLayout(model)
    renamed = {
        old: each.first_name for each in conversions(model, updates) if not each.converter for old in each.patterns
    }
    pieces = _saved_pieces(layout, own) if updates.keys() - renamed.keys() else {}
    changes: dict[str, Change] = {}
    shapes: dict[str, torch.Size] = {}
    by_piece: dict[str, dict[str, Update]] = defaultdict(dict)
    left_over = []
    for name, update in updates.items():
        if name not in renamed and name in pieces and update.fits(pieces[name][0]):
            for whole in pieces[name][1]:
                by_piece[whole][name] = update
        elif (place := _place_of(renamed.get(name, name), update, own)) and place not in changes:
            changes[place] = update.apply
            if "whole" in update.parts:
                shapes[place] = update.shape(own[place].shape)
        else:
            left_over.append(name)
    if left_over:
        raise QuantplanError(f"{misfit}, which has no place for {listed(left_over, 3)}. Is that the right base?")
    read = reader_of(model, source.read)
    changes |= {name: partial(_merged_in_pieces, layout, read, name, each) for name, each in by_piece.items()}
    return changes, shapes


def _saved_pieces(layout: SavedLayout, own: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, list[str]]]:
    """The checkpoint's own tensors, on which an older transformers trained, with the model's that each is part of."""
    return {
        piece: (outline, list(conversion.patterns))
        for conversion in layout.conversions.values()
        for piece, outline in layout.tensors(conversion, lambda name: own[name].to("meta")).items()
    }


def _merged_in_pieces(
    layout: SavedLayout, read: Read, name: str, updates: Mapping[str, Update], base: Tensor
) -> Tensor:
    pieces = layout.tensors(layout.conversions[name], lambda each: base if each == name else read(each))
    pieces |= {piece: update.apply(pieces[piece]) for piece, update in updates.items()}
    return layout.reader(InMemory(pieces), pieces)(name)


def _place_of(name: str, update: Update, own: Mapping[str, Tensor]) -> str | None:
    """It may have been trained on a part of the model, such as the language model, whose names are shorter."""
    candidates = [name] if name in own else [each for each in own if _is_within(name, each)]
    fitting = [each for each in candidates if update.fits(own[each])]
    return fitting[0] if len(fitting) == 1 else None


def _is_within(short: str, long: str) -> bool:
    """Whether the long name has only some more modules around the short one's."""
    wanted, parts = short.split("."), long.split(".")
    if wanted[-2:] != parts[-2:] or [*filter(str.isdecimal, wanted)] != [*filter(str.isdecimal, parts)]:
        return False
    remaining = iter(parts)
    return all(part in remaining for part in wanted)


def _adopt_settings(model: "PreTrainedModel", adapter: Repository, shapes: Mapping[str, torch.Size]) -> None:
    """Training may have added tokens, or set the number of classes."""
    from transformers import GenerationConfig

    config, text, own = model.config, model.config.get_text_config(), model.state_dict()
    resized = {name: shape for name, shape in shapes.items() if shape != own[name].shape}
    vocabulary, labels = getattr(text, "vocab_size", None), config.num_labels
    for name, shape in resized.items():
        if own[name].shape[1:] != shape[1:] or len(own[name]) not in (vocabulary, labels):
            raise QuantplanError(f"The adapter {adapter.name} has {name} in another shape. Name the base it was for.")
        module = model.get_submodule(name.rpartition(".")[0])
        vars(module).update({size: shape[0] for size in ("num_embeddings", "out_features") if hasattr(module, size)})
        if len(own[name]) == vocabulary:
            text.vocab_size = shape[0]
        else:
            config.num_labels = shape[0]
    if (path := adapter.find("config.json")) and (names := read_json(path).get("id2label")):
        config.id2label = {int(number): name for number, name in names.items()}
        config.label2id = {name: number for number, name in config.id2label.items()}
    if model.can_generate() and (path := adapter.find("generation_config.json")):
        model.generation_config = GenerationConfig.from_dict(read_json(path))
