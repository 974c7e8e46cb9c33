"""A folder of images, through the model's own preprocessing."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from analyzer import QuantplanError

from ...extras import require
from ...progress import Tell
from ..models.source import Source
from .folders import opened
from .samples import OWN_INPUTS, Sample, example_tensors, from_hub

Preprocess = Callable[[Image.Image], Sample]

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}

_FAULTS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_MODES = {1: "L", 3: "RGB"}
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def read_images(paths: Sequence[Path], source: Source, samples: int, tell: Tell) -> list[Sample]:
    preprocess = _preprocessor(source)
    return [preprocess(image) for image in opened(paths, samples, _open, _FAULTS, tell)]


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
    if preprocess := _hub_preprocessor(source, name, inputs[name]):
        return preprocess
    transform = _library_transform(source, inputs[name]) or _by_shape(inputs[name])
    return lambda image: {name: transform(image)[None] if inputs[name].ndim == 4 else transform(image)}


def _is_image(name: str, tensor: Tensor) -> bool:
    if tensor.ndim not in (3, 4) or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return name == "pixel_values"
    return tensor.shape[-3] in _MODES or tensor.shape[-1] in _MODES


def _hub_preprocessor(source: Source, name: str, example: Tensor) -> Preprocess | None:
    def load(name: str, **options: object) -> Callable[..., Sample]:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(name, **options)

    processor = from_hub(source, "image processor", load)
    if processor is None:
        return None
    size = example.shape[-2:] if source.example_given and example.ndim == 4 else None

    def preprocess(image: Image.Image) -> Sample:
        if example.ndim == 4 and example.shape[1] == 1:
            image = image.convert("L")
        sample = dict(processor(image, return_tensors="pt"))
        if size and name in sample and sample[name].shape[-2:] != size:
            as_it_is = {step: False for step in ("do_resize", "do_center_crop", "do_pad") if hasattr(processor, step)}
            sample = dict(processor(_fitted(image, *size), return_tensors="pt", **as_it_is))
        return sample

    return preprocess


def _fitted(image: Image.Image, height: int, width: int) -> Image.Image:
    return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)


def _library_transform(source: Source, example: Tensor) -> Callable[[Image.Image], Tensor] | None:
    if hasattr(source.model, "pretrained_cfg") and example.shape[-3] == 3:
        data = require("timm.data", "timm")
        settings = data.resolve_model_data_config(source.model) | {"input_size": tuple(example.shape[-3:])}
        return data.create_transform(**settings)
    if source.library == "torchvision":
        weights = require("torchvision.models", "torchvision").get_model_weights(source.name.partition(":")[2])
        transform = weights.DEFAULT.transforms()
        if crop := getattr(transform, "crop_size", None):
            return transform if (crop[0], crop[-1]) == example.shape[-2:] else None
        if not source.example_given:
            return transform
        transform = copy.copy(transform)
        transform.resize_size = None  # that of a segmentation model
        return lambda image: transform(_fitted(image, *example.shape[-2:]))
    return None


def _by_shape(example: Tensor) -> Callable[[Image.Image], Tensor]:
    """Resized and cropped to the example. Its values tell the scale: 0 to 255, 0 to 1, or ImageNet's normalisation."""
    channels_first = example.shape[-3] in _MODES
    channels, height, width = example.shape[-3:] if channels_first else (example.shape[-1], *example.shape[-3:-1])
    mean, std = _IMAGENET_MEAN, _IMAGENET_STD
    if channels == 1:
        mean, std = mean.mean(), std.mean()

    def transform(image: Image.Image) -> Tensor:
        fitted = _fitted(image.convert(_MODES[channels]), height, width)
        pixels = torch.from_numpy(np.array(fitted, np.float32)).reshape(height, width, channels)
        if example.min() < 0:
            pixels = (pixels / 255 - mean) / std
        elif example.max() <= 1 and example.is_floating_point():
            pixels = pixels / 255
        return pixels.permute(2, 0, 1).contiguous() if channels_first else pixels

    return transform
