"""The tokenizer and the processors that come with a Hugging Face model."""

from typing import TYPE_CHECKING, Any, NamedTuple

from analyzer import QuantplanError
from analyzer.errors import brief

from .repository import Repository
from .source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OWN_INPUTS = "Give ready inputs instead, as a .safetensors or .npz file or by file.py:factory."


class Kind(NamedTuple):
    name: str
    loader: str  # a class of transformers
    files: tuple[str, ...]  # a repository that has such a preprocessor has one of these


_OF_MEDIA = ("preprocessor_config.json", "processor_config.json")
TOKENIZER = Kind("tokenizer", "AutoTokenizer", ("tokenizer_config.json", "tokenizer.json", "vocab.txt"))
IMAGE_PROCESSOR = Kind("image processor", "AutoImageProcessor", _OF_MEDIA)
FEATURE_EXTRACTOR = Kind("feature extractor", "AutoFeatureExtractor", _OF_MEDIA)
PROCESSOR = Kind("processor", "AutoProcessor", _OF_MEDIA)


def home_of(source: Source, kind: Kind) -> Repository | None:
    return next((each for each in source.repositories if any(map(each.find, kind.files))), None)


def preprocessor_of(source: Source, kind: Kind) -> Any:
    """None for a model that is not from Hugging Face. It is loaded once."""
    import transformers

    if kind in source.preprocessors or not source.repositories:
        return source.preprocessors.get(kind)
    repository = home_of(source, kind) or source.repositories[-1]
    try:
        loaded = getattr(transformers, kind.loader).from_pretrained(repository.name, **repository.options)
        if kind is TOKENIZER and set(loaded.get_vocab()) <= set(loaded.all_special_tokens):
            raise FileNotFoundError("there are no tokenizer files")  # transformers makes an empty one then
    except Exception as error:
        repository.check_reachable(*kind.files)
        needs_code = "trust_remote_code" in str(error) and not repository.trust_remote_code
        cure = "If you trust its code, add --trust-remote-code." if needs_code else OWN_INPUTS
        raise QuantplanError(f"Cannot load the {kind.name} of {repository.name} ({brief(error)}). {cure}") from error
    source.preprocessors[kind] = loaded
    return loaded


def tokenizer_of(source: Source) -> "PreTrainedTokenizerBase":
    if (tokenizer := preprocessor_of(source, TOKENIZER)) is None:
        raise QuantplanError(f"{source.name} comes with no tokenizer. {OWN_INPUTS}")
    return tokenizer
