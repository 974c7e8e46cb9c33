"""Tells the format of a result from what it holds, whichever tool wrote it."""

from pathlib import Path

from analyzer import QuantplanError
from analyzer.errors import listed

from ..outputs.declarations import CHECKPOINT
from ..sources.models.repository import read_json
from . import FILE_FORMATS, FileFormat
from .onnx.names import DECODER_WITH_PAST, MODEL

_FORMS = "Give an .onnx or .gguf file, or a folder of ONNX, MLX, compressed-tensors or quantplan."


def result_at(path: Path) -> tuple[FileFormat, Path]:
    """With the file to judge, if that is all that a folder has."""
    by_suffix = {each.suffix: each for each in FILE_FORMATS.values() if each.suffix}
    if not path.exists():
        raise QuantplanError(f"There is no file or folder {path}. {_FORMS}")
    if path.is_file():
        if path.suffix.lower() not in by_suffix:
            raise QuantplanError(f"Cannot tell what {path} holds. {_FORMS}")
        return by_suffix[path.suffix.lower()], path
    if (path / CHECKPOINT).is_file():
        return FILE_FORMATS["quantplan"], path
    if name := _declared_format(path):
        return FILE_FORMATS[name], path
    files = sorted(each for place in (path, path / "onnx") for each in place.glob("*") if each.suffix in by_suffix)
    if (path / DECODER_WITH_PAST).is_file() or files == [path / MODEL]:
        return FILE_FORMATS["onnx"], path
    if len(files) > 1:
        raise QuantplanError(f"{path} holds several results: {listed(map(str, files), 3)}. Give one of them.")
    if not files:
        raise QuantplanError(f"{path} holds no quantized model. {_FORMS}")
    return result_at(files[0])


def _declared_format(folder: Path) -> str | None:
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        return None
    config = read_json(folder / "config.json")
    if config.get("quantization"):
        return "mlx"
    settings = config.get("quantization_config") or config.get("compression_config")
    if not isinstance(settings, dict):
        return None
    if "config_groups" in settings and settings.get("quant_method", "compressed-tensors") == "compressed-tensors":
        return "compressed-tensors"
    raise QuantplanError(
        f"{folder} is quantized by {settings.get('quant_method', 'a method')!s:.40}, which quantplan does not read. "
        "Load it with transformers, and give that model to `quant.evaluate`."
    )
