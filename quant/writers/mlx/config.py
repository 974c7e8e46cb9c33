"""config.json. mlx-lm reads it in the form in which models are published, which transformers no longer writes."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...plans.specs import WeightSpec
from ...sources.models.hub import config_of
from ...sources.models.repository import read_json
from ...sources.models.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Settings = dict[str, Any]

_OF_ANOTHER_FORMAT = ("quantization", "quantization_config", "torch_dtype")


def model_settings(model: "PreTrainedModel", source: Source) -> Settings:
    """The source's own file, with what that leaves unsaid, and with what has been changed since it was loaded."""
    settings = _spelled_out(model.config)
    if source.repositories and (path := source.repositories[-1].find("config.json")):
        loaded = _spelled_out(config_of(source.repositories[-1]))
        if loaded["model_type"] == settings["model_type"]:  # or else the model is only a part of the source's
            settings = _merged(settings, loaded, read_json(path))
    own = {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    return {key: value for key, value in settings.items() if key not in _OF_ANOTHER_FORMAT} | own


def with_quantization(settings: Settings, specs: Mapping[str, WeightSpec]) -> Settings:
    """`specs` are by the module's path in mlx-lm. The commonest goes at the top."""
    entries = {path: {"group_size": spec.group_size, "bits": spec.bits} for path, spec in specs.items()}
    [(usual, _)] = Counter(tuple(entry.items()) for entry in entries.values()).most_common(1)
    exceptions = {path: entry for path, entry in entries.items() if entry != dict(usual)}
    quantization = {**dict(usual), "mode": "affine", **exceptions}
    return {**settings, "quantization": quantization, "quantization_config": quantization}  # the hub reads the second


def _spelled_out(config: "PreTrainedConfig") -> Settings:
    """Every setting, under each name that it has had, and those that transformers works out from the others."""
    settings: Settings = json.loads(config.to_json_string(use_diff=False))
    settings.pop("_name_or_path", None)  # it may be a path on this machine
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            settings[key] = _spelled_out(part)
    settings |= {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    heads, hidden = settings.get("num_attention_heads"), settings.get("hidden_size")
    implied = {
        "head_dim": hidden // heads if isinstance(heads, int) and hidden else None,
        "vocab_size": (settings.get("text_config") or {}).get("vocab_size"),
        "sliding_window_pattern": settings.get("_sliding_window_pattern"),
    }
    # The tokenizer's loader reads this file too, and cannot set what the class computes.
    settings = {key: value for key, value in implied.items() if value and not hasattr(type(config), key)} | settings
    return settings | _rotary_settings(settings.get("rope_parameters") or {})


def _rotary_settings(parameters: Settings) -> Settings:
    """Without these, most models of mlx-lm would take a default, and say nothing."""
    if "full_attention" in parameters:
        local = (parameters.get("sliding_attention") or {}).get("rope_theta")
        return _rotary_settings(parameters["full_attention"] or {}) | ({"rope_local_base_freq": local} if local else {})
    if "rope_theta" not in parameters:
        return {}
    kind, theta = parameters.get("rope_type", "default"), parameters["rope_theta"]
    share = parameters.get("partial_rotary_factor")
    scaling = None if kind == "default" else {"type": kind, **parameters}
    partial = {"partial_rotary_factor": share, "rotary_pct": share} if share else {}
    return {"rope_theta": theta, "rotary_emb_base": theta, "rope_scaling": scaling, **partial}


def _merged(now: Settings, as_loaded: Settings, published: Settings) -> Settings:
    merged = published | now
    for key in now.keys() & published.keys():
        if key.endswith("_config") and all(isinstance(each.get(key), dict) for each in (now, as_loaded, published)):
            merged[key] = _merged(now[key], as_loaded[key], published[key])
        elif now[key] == as_loaded.get(key):
            merged[key] = published[key]
    merged.pop("_name_or_path", None)
    return merged
