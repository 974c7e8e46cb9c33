"""Images, through the model's own preprocessing."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from analyzer import QuantplanError

from ...extras import require
from ...progress import Tell
from ..models.preprocessors import IMAGE_PROCESSOR, OWN_INPUTS, preprocessor_of
from ..models.source import Source
from .media import Media, opened
from .normalization import Normalization, guess_from, read_normalization
from .pictures import FAULTS, Span, as_image, pixels_of, span_of
from .samples import Sample, example_tensors, spread

Preprocess = Callable[[np.ndarray], Sample]

_CHANNELS = (1, 3)
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_OTHERWISE = "If it was trained on another, add --normalize, as in 0..1, -1..1, imagenet or MEAN/DEVIATION."


def read_images(
    files: Sequence[Media], source: Source, samples: int, normalize: str | None, tell: Tell
) -> list[Sample]:
    inputs = example_tensors(source)
    name = next((name for name, tensor in inputs.items() if _is_image(name, tensor)), None)
    if name is None:
        raise QuantplanError(f"{source.name} does not read images: its inputs are {', '.join(inputs)}. {OWN_INPUTS}")
    span = span_of(spread(files, samples), tell)
    preprocess = _preprocessor(source, name, inputs[name], normalize, span, tell)
    return list(map(preprocess, opened(files, samples, partial(pixels_of, span=span), FAULTS, tell)))


def _preprocessor(
    source: Source, name: str, example: Tensor, normalize: str | None, span: Span | None, tell: Tell
) -> Preprocess:
    given = read_normalization(normalize) if normalize else None
    own = _hub_preprocessor(source, name, example, given)
    if not (own or given):
        own = _library_preprocessor(source, name, example)
    if own:
        if source.has_own_weights and not given:
            tell(f"The images get the normalisation that was published with {source.name}. {_OTHERWISE}")
        return own
    if given is None:
        given = read_normalization(guess := guess_from(example, span))
        tell(f"{source.name} does not tell its normalisation, so {guess} was guessed from the example. {_OTHERWISE}")
    return partial(_by_shape, name, example, given)


def _is_image(name: str, tensor: Tensor) -> bool:
    if tensor.ndim not in (3, 4) or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return name == "pixel_values"
    return tensor.shape[-3] in _CHANNELS or tensor.shape[-1] in _CHANNELS


def _hub_preprocessor(source: Source, name: str, example: Tensor, given: Normalization | None) -> Preprocess | None:
    if (
        source.library not in ("transformers", "user")
        or (processor := preprocessor_of(source, IMAGE_PROCESSOR)) is None
    ):
        return None
    size = example.shape[-2:] if source.example_given and example.ndim == 4 else None
    is_grey = example.ndim == 4 and example.shape[1] == 1

    def preprocess(pixels: np.ndarray) -> Sample:
        image = as_image(pixels).convert("L" if is_grey else "RGB")
        sample = dict(processor(image, return_tensors="pt"))
        if size and name in sample and sample[name].shape[-2:] != size:
            as_it_is = {step: False for step in ("do_resize", "do_center_crop", "do_pad") if hasattr(processor, step)}
            sample = dict(processor(_fitted(image, *size), return_tensors="pt", **as_it_is))
        return sample

    return _renormalized(preprocess, name, given) if given else preprocess


def _renormalized(preprocess: Preprocess, name: str, given: Normalization) -> Preprocess:
    """Processors differ in the options that they heed. What they make of black and of white tells what to undo."""
    black, white = (preprocess(np.full((256, 256, 3), value, np.uint8))[name] for value in (0, 255))
    if black.ndim != 4:
        raise QuantplanError(
            "This model's processor cuts images into patches, so --normalize cannot follow it. Drop it."
        )
    black, white = (each[..., :1, :1] for each in (black, white))
    mean, deviation = (torch.tensor(each)[:, None, None] for each in given.for_channels(black.shape[1]))

    def renormalized(pixels: np.ndarray) -> Sample:
        sample = preprocess(pixels)
        return sample | {name: ((sample[name] - black) / (white - black) - mean) / deviation}

    return renormalized


def _fitted(image: Image.Image, height: int, width: int) -> Image.Image:
    return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)


def _library_preprocessor(source: Source, name: str, example: Tensor) -> Preprocess | None:
    if transform := _library_transform(source, example):
        return lambda pixels: _sample(name, example, transform(as_image(pixels)))
    return None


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


def _by_shape(name: str, example: Tensor, normalization: Normalization, pixels: np.ndarray) -> Sample:
    """Resized and cropped to the example. Each channel goes as floats, which keeps a deep image's shades."""
    channels_first = example.shape[-3] in _CHANNELS
    channels, height, width = example.shape[-3:] if channels_first else (example.shape[-1], *example.shape[-3:-1])
    planes = [pixels @ _GREY] if channels == 1 else pixels.transpose(2, 0, 1)
    images = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    fitted = np.stack([np.asarray(_fitted(each, height, width)) for each in images], 2)
    mean, deviation = map(torch.tensor, normalization.for_channels(channels))
    image = (torch.from_numpy(fitted) / 255 - mean) / deviation
    image = image if example.is_floating_point() else image.round()
    return _sample(name, example, image.permute(2, 0, 1).contiguous() if channels_first else image)


def _sample(name: str, example: Tensor, image: Tensor) -> Sample:
    return {name: image[None] if example.ndim == 4 else image}
