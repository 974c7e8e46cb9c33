"""What a folder holds beside its weights: the config, the tokenizer and the preprocessors."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

from ...sources.models.repository import Repository

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

_COPIED = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model",
    "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json",
    "chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json", "normalizer.json", "generation_config.json",
)  # fmt: skip
_OF_OWN_CODE = ("*.py", "*.model", "*.tiktoken")  # a model that brings its code may have a tokenizer of its own too


def write_config(folder: Path, model: "PreTrainedModel", dtype: str, quantization: dict[str, object]) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        each.dtype = dtype
    config.quantization_config = quantization
    config.to_json_file(folder / CONFIG)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)


def preprocessing_files(model: "PreTrainedModel", repository: Repository | None) -> list[Path]:
    """Those of the source that are copied as they are."""
    if repository is None:
        return []
    files = [path for name in _COPIED if (path := repository.find(name))]
    if getattr(model.config, "auto_map", None) and (config := repository.find(CONFIG)):
        files += [path for pattern in _OF_OWN_CODE for path in config.parent.glob(pattern)]
    return files
