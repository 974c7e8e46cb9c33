"""A folder of images, through the model's own preprocessing."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief

from ..extras import require
from .models import Source
from .samples import OWN_INPUTS, batches_like, example_tensors, from_hub, spread

Preprocess = Callable[[Image.Image], Mapping[str, Tensor]]

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_MODES = {1: "L", 3: "RGB"}
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def read_images(folder: Path, source: Source, samples: int) -> list[Any]:
    paths = list(_image_files(folder))
    if not paths:
        raise QuantplanError(f"There are no images in {folder}. For text or arrays, name the file itself.")
    preprocess = _preprocessor(source)
    chosen = spread(paths, samples)
    found, fault = [], None
    for path in dict.fromkeys([*chosen, *paths]):  # the others stand in for broken files
        try:
            image = _open(path)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            fault = f"{path} ({brief(error)})"
            continue
        found.append(preprocess(image))
        if len(found) == len(chosen):
            break
    if not found:
        raise QuantplanError(f"No image in {folder} can be read, such as {fault}. Check the files.")
    return batches_like(source, found, "a folder of images")


def _image_files(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (place := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file())


def _open(path: Path) -> Image.Image:
    """As a viewer shows it: upright, and with white behind what is transparent."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _preprocessor(source: Source) -> Preprocess:
    inputs = example_tensors(source)
    name = next((name for name, tensor in inputs.items() if _is_image(name, tensor)), None)
    if name is None:
        raise QuantplanError(f"{source.name} does not read images: its inputs are {', '.join(inputs)}. {OWN_INPUTS}")
    if processor := from_hub(source, "image processor", _image_processor):
        grey = inputs[name].ndim == 4 and inputs[name].shape[1] == 1
        return lambda image: processor(image.convert("L") if grey else image, return_tensors="pt")
    transform = _library_transform(source, inputs[name]) or _by_shape(inputs[name])
    return lambda image: {name: transform(image)[None] if inputs[name].ndim == 4 else transform(image)}


def _is_image(name: str, tensor: Tensor) -> bool:
    if tensor.ndim not in (3, 4) or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return name == "pixel_values"
    return tensor.shape[-3] in _MODES or tensor.shape[-1] in _MODES


def _image_processor(name: str) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def _library_transform(source: Source, example: Tensor) -> Callable[[Image.Image], Tensor] | None:
    if hasattr(source.model, "pretrained_cfg") and example.shape[-3] == 3:
        data = require("timm.data", "timm")
        settings = data.resolve_model_data_config(source.model) | {"input_size": tuple(example.shape[-3:])}
        return data.create_transform(**settings)
    if source.library == "torchvision":
        weights = require("torchvision.models", "torchvision").get_model_weights(source.name.partition(":")[2])
        transform = weights.DEFAULT.transforms()
        crop = getattr(transform, "crop_size", None)
        return transform if crop is None or (crop[0], crop[-1]) == example.shape[-2:] else None
    return None


def _by_shape(example: Tensor) -> Callable[[Image.Image], Tensor]:
    """Resized and cropped to the example. Its values tell the scale: 0 to 255, 0 to 1, or ImageNet's normalisation."""
    channels_first = example.shape[-3] in _MODES
    channels, height, width = example.shape[-3:] if channels_first else (example.shape[-1], *example.shape[-3:-1])
    mean, std = _IMAGENET_MEAN, _IMAGENET_STD
    if channels == 1:
        mean, std = mean.mean(), std.mean()

    def transform(image: Image.Image) -> Tensor:
        fitted = ImageOps.fit(image.convert(_MODES[channels]), (width, height), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(fitted, np.float32)).reshape(height, width, channels)
        if example.min() < 0:
            pixels = (pixels / 255 - mean) / std
        elif example.max() <= 1 and example.is_floating_point():
            pixels = pixels / 255
        return pixels.permute(2, 0, 1).contiguous() if channels_first else pixels

    return transform
