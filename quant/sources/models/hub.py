"""transformers models, by id or folder."""

import copy
import inspect
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from analyzer import QuantplanError
from analyzer.errors import listed

from .already_quantized import Decoded, coded_weights, is_coded, refuse
from .checkpoints import read_weights
from .lazy import LazyWeights, Unread
from .mxfp4_experts import Unpacked
from .repository import CONFIGS, NAMES, Repository, read_json
from .saved_names import conversions
from .shards import InMemory, SavedTensors, Shards
from .source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Report = Mapping[str, set[str]]  # what `from_pretrained` says of the keys

_MASK_AXES = 4  # old checkpoints hold attention masks as bytes


def read_config(repository: Repository) -> dict[str, Any]:
    for filename in CONFIGS:
        if path := repository.find(filename):
            return read_json(path)
    repository.check_reachable("config.json")
    raise QuantplanError(f"{repository.name} has no config.json. {NAMES}")


def with_weights(repository: Repository, lazy: bool = False, config: "PreTrainedConfig | None" = None) -> Source:
    """With `lazy`, parameters that are in safetensors files stay there until they are read."""
    with repository.loading("transformers"):
        config = config or config_of(repository)
        is_saved_class = config.architectures == read_config(repository).get("architectures")
        saved = _saved_tensors(repository, config)
        on_disk = isinstance(saved, Shards)
        quantization = vars(config).pop("quantization_config", None) or {}
        unpacked = Unpacked(saved)
        try:
            tensors: SavedTensors = _decoded(unpacked, repository, quantization)
        except QuantplanError:
            if not (on_disk and _can_dequantize(quantization)):
                raise
            tensors, on_disk = _dequantized(repository, quantization), False

        has_more = getattr(config, "extra_files", None)  # only `from_pretrained` itself finds those
        read = None
        if lazy and on_disk and not has_more:
            model, report = _from_tensors(repository, config, {k: Unread(t) for k, t in tensors.outline.items()})
            read = LazyWeights(model, tensors).read
        elif on_disk and not (coded_weights(saved) or unpacked.packed):
            model, report = _from_pretrained(repository.name, repository, config)
        else:
            model, report = _from_tensors(repository, config, {name: tensors.read(name) for name in tensors.outline})

        source = Source(repository.name, "transformers", model, read=read, missing=sorted(report["missing_keys"]))
        unused = _account_for(tensors, source, report)
        if isinstance(tensors, Decoded) and is_saved_class:  # another class leaves out a head
            # Old checkpoints hold a large causal mask for each block, which no loader reads.
            learned = (name for name in unused if tensors.outline[name].shape[:2] != (1, 1))
            source.unloaded = tensors.in_float(learned, model.dtype)
            if isinstance(saved, Shards) and not tensors.scales and len(source.unloaded.outline) == len(unused):
                source.weight_files = saved.files
        else:
            source.unloaded = InMemory({})
        source.packed = {name: each for name, each in unpacked.packed.items() if name not in unused}
    if unpacked.packed:  # it was trained so, and has no float original
        source.notes.append(f"The experts of {repository.name} are MXFP4. Errors are measured from their values.")
    elif coded_weights(saved) or quantization:
        source.warnings.append(
            f"{repository.name} is already quantized. Its weights were decoded, so errors are measured from those. "
            "The float model that it was made from will give a better result."
        )
    return source


def from_config(repository: Repository, device: str, config: "PreTrainedConfig | None" = None) -> nn.Module:
    with repository.loading("transformers"):
        config = config or config_of(repository)
        model = _built(repository, config, device)
        _read_generation_config(repository, model)
        return model


def unloaded_tensors(source: Source) -> SavedTensors:
    """What the checkpoint holds beside the model, such as a draft block. Also for a model that we did not load."""
    if source.unloaded is not None:
        return source.unloaded
    # Of any other tensor that it leaves out, transformers has told the user.
    ignores_some = getattr(source.model, "_keys_to_ignore_on_load_unexpected", None)
    if ignores_some and source.repositories and source.repositories[-1].weight_files("model.safetensors"):
        saved = with_weights(source.repositories[-1], lazy=True)
        if type(saved.model) is type(source.model) or source.model.can_generate():  # type: ignore[operator]
            return unloaded_tensors(saved)
    return InMemory({})


def config_of(
    repository: Repository, class_name: str | None = None, settings: Mapping[str, Any] | None = None
) -> "PreTrainedConfig":
    """`class_name` is a model's or an Auto class's, in place of the config's own. `settings` replace the file."""
    config = _config(repository, settings)
    has_head = any(re.search("For[A-Z]|LMHead", name) for name in config.architectures or ())
    if class_name is None and has_head and not config.is_encoder_decoder and _is_pooled(repository):
        class_name = "AutoModel"  # as sentence-transformers loads it, whatever it was trained as
    _choose_class(config, class_name)
    return config


def _is_pooled(repository: Repository) -> bool:
    return any(str(module.get("type")).endswith(".Pooling") for module in repository.modules())


def _choose_class(config: "PreTrainedConfig", name: str | None) -> None:
    import transformers

    cls = getattr(transformers, name, None) if name else None
    if hasattr(cls, "_model_mapping"):
        cls = cls._model_mapping.get(type(config), None)  # type: ignore[union-attr]
    # The class of a language model alone does not take the config of a whole that has one, so the whole is loaded.
    if isinstance(cls, type) and issubclass(type(config), getattr(cls, "config_class", None) or object):
        config.architectures = [cls.__name__]


def _built(repository: Repository, config: "PreTrainedConfig", device: str) -> "PreTrainedModel":
    cls = model_class(config)
    with torch.device(device), _RealNumbers():
        if hasattr(cls, "from_config"):
            return cls.from_config(config, trust_remote_code=repository.trust_remote_code)
        return cls._from_config(config)


class _RealNumbers(TorchFunctionMode):
    """Some models keep a stride or a length in a tensor. On the meta device it would have no value."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_number = func is torch.tensor and args and isinstance(args[0], int | float)
        return func(*args, **(kwargs or {}) | ({"device": "cpu"} if is_number else {}))


def model_class(config: "PreTrainedConfig") -> Any:
    """The class that the config names, or else the one that people use such a model through."""
    import transformers

    for architecture in config.architectures or ():
        if type(config).__module__.startswith("transformers.") and hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    # Encoders such as BERT have a causal variant that nobody means.
    causal = () if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else ("CausalLM",)
    for task in ("ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", *causal):
        auto = getattr(transformers, f"AutoModelFor{task}")
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    return transformers.AutoModel


def _config(repository: Repository, given: Mapping[str, Any] | None = None) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, AutoConfig

    name, settings = repository.name, given or read_config(repository)
    if settings.get("model_type") in CONFIG_MAPPING and not repository.trust_remote_code:
        # From our own reading of the file, which takes any encoding.
        text = json.dumps(settings).replace('{"__float__": "Infinity"}', "Infinity")
        return CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(text), name_or_path=name)
    if "auto_map" in settings and not repository.trust_remote_code:
        raise QuantplanError(f"{name} is built by code from its repository. If you trust it, add --trust-remote-code.")
    config = AutoConfig.from_pretrained(name, **repository.options)
    return type(config).from_dict(dict(given), name_or_path=name) if given else config


def _saved_tensors(repository: Repository, config: "PreTrainedConfig") -> SavedTensors:
    """Found by us: sent to a repository without safetensors, transformers asks a service to convert it."""
    filename = getattr(config, "transformers_weights", None) or "model.safetensors"
    if ".safetensors" in filename and (paths := repository.weight_files(filename)):
        return Shards(paths)
    if repository.allow_pickle and (paths := repository.weight_files("pytorch_model.bin")):
        return read_weights(paths, allow_pickle=False)  # they hold only tensors, so nothing in them needs to run
    raise repository.no_safetensors()


def _decoded(saved: SavedTensors, repository: Repository, quantization: Mapping[str, Any]) -> Decoded:
    if quantization.get("transform_config"):  # the weights fit only inputs that are rotated as the model runs
        refuse(repository.name, ["transform_config"])
    decoded = Decoded(saved, repository.name, quantization)
    if quantization and not decoded.scales and (coded := [k for k, t in saved.outline.items() if is_coded(t)]):
        refuse(repository.name, coded)
    return decoded


def _can_dequantize(quantization: Mapping[str, Any]) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    settings_class = AUTO_QUANTIZATION_CONFIG_MAPPING.get(quantization.get("quant_method"))
    takes_it = settings_class and "dequantize" in inspect.signature(settings_class.__init__).parameters
    return bool(takes_it) and not quantization.get("transform_config")


def _dequantized(repository: Repository, quantization: Mapping[str, Any]) -> SavedTensors:
    """The float weights that transformers makes of a format that it knows."""
    config = _config(repository)
    config.quantization_config = {**quantization, "dequantize": True}
    try:
        model, report = _from_pretrained(repository.name, repository, config)
    except ImportError as error:
        refuse(repository.name, [f"{quantization['quant_method']}, without its package: {error}"])
    tensors = InMemory(model.state_dict())
    if left := [*report["missing_keys"], *report["unexpected_keys"], *coded_weights(tensors)]:
        refuse(repository.name, left)
    return tensors


def _from_pretrained(
    name: str | None, repository: Repository, config: "PreTrainedConfig", **more: object
) -> tuple["PreTrainedModel", Report]:
    cls = model_class(config)
    if name is None and hasattr(cls, "from_config"):  # an Auto class needs a name to choose the real one
        cls = type(_built(repository, copy.deepcopy(config), "meta"))
    return cls.from_pretrained(
        name,
        config=config,
        use_kernels=False,  # they are code from the hub
        output_loading_info=True,
        **repository.options,
        **more,
    )


def _from_tensors(
    repository: Repository, config: "PreTrainedConfig", tensors: Mapping[str, object]
) -> tuple["PreTrainedModel", Report]:
    """`from_pretrained` takes tensors only without a name, so what it would find by the name is added here."""
    model, report = _from_pretrained(None, repository, config, state_dict=tensors)
    model.name_or_path = model.config.name_or_path = repository.name
    _read_generation_config(repository, model)
    return model, report


def _read_generation_config(repository: Repository, model: "PreTrainedModel") -> None:
    from transformers import GenerationConfig

    if model.can_generate():
        if path := repository.find("generation_config.json"):
            model.generation_config = GenerationConfig.from_dict(read_json(path))
        else:
            settings = read_config(repository)
            model.generation_config = GenerationConfig.from_dict(settings, _from_model_config=True)


def _account_for(tensors: SavedTensors, source: Source, report: Report) -> list[str]:
    """Every tensor in the files is used, or named. Returns the latter."""
    made = conversions(source.model, tensors.outline)
    used = {name for conversion in made for name in conversion.patterns}
    unused = [name for name in tensors.outline if name not in used]
    parameters = dict(source.model.named_parameters(remove_duplicate=False))
    # Codes either take the place of a parameter, or lie unused while it is missing.
    suspects = [name for conversion in made if conversion.first_name in parameters for name in conversion.patterns]
    if source.missing:
        suspects += [name for name in unused if tensors.outline[name].ndim < _MASK_AXES]
    if coded := [name for name in suspects if is_coded(tensors.outline[name])]:
        refuse(source.name, coded)
    if unused:
        # Counters hold nothing learned, and the model's class may declare others to be of no use, such as masks.
        matters = report["unexpected_keys"] and any(tensors.outline[name].is_floating_point() for name in unused)
        said = source.warnings if matters else source.notes
        said.append(f"{type(source.model).__name__} does not use these tensors of {source.name}: {listed(unused, 4)}.")
    return unused
