"""The example of a transformers model: what its config tells, and all else that its preprocessors would give it."""

import inspect
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from analyzer.errors import brief

from .config_examples import Inputs, example_for, first_that_runs
from .preprocessors import FEATURE_EXTRACTOR, IMAGE_PROCESSOR, PROCESSOR, TOKENIZER, home_of, preprocessor_of
from .source import Source, generates

_SIDE = 224


def example_of(source: Source) -> Inputs:
    example = example_for(source.model)
    try:
        further = dict(_further_inputs(source, example))
    except Exception as error:  # a model can be planned without them, and data that needs them says so again
        source.warnings.append(
            f"The preprocessor of {source.name} does not run ({brief(error.__cause__ or error)}), so its inputs are "
            f"taken to be {', '.join(example)}. If it has more, give them all with --input."
        )
        return example
    return first_that_runs(source.model, [example | further, example]) if further else example


def taken_by(model: nn.Module, given: Mapping[str, object]) -> Inputs:
    """Those of a preprocessor's results that are inputs of the model."""
    takes = inspect.signature(model.forward).parameters.keys() - {"labels"}
    return {name: each for name, each in given.items() if name in takes and isinstance(each, Tensor)}


def continues_text(model: nn.Module, inputs: Inputs) -> bool:
    return "input_ids" in inputs and "decoder_input_ids" not in inputs and generates(model)


def _further_inputs(source: Source, example: Inputs) -> Iterator[tuple[str, Tensor]]:
    model = source.model
    if continues_text(model, example):
        # Runtimes give a language model its tokens alone. Only an image may need more than the config tells.
        lacks_image = "pixel_values" in inspect.signature(model.forward).parameters.keys() - example.keys()
        if lacks_image and home_of(source, PROCESSOR):
            yield from taken_by(model, _with_an_image(source)).items()
        return
    if "input_ids" in example and home_of(source, TOKENIZER):
        encoded = taken_by(model, preprocessor_of(source, TOKENIZER)("a", return_tensors="pt"))
        yield from ((name, torch.zeros_like(example["input_ids"])) for name in encoded if name not in example)
    if (pixels := example.get("pixel_values")) is not None and pixels.dim() == 4 and home_of(source, IMAGE_PROCESSOR):
        image = Image.new("L" if pixels.shape[1] == 1 else "RGB", (pixels.shape[3], pixels.shape[2]))
        processor = preprocessor_of(source, IMAGE_PROCESSOR)
        options = {"do_resize": False} if hasattr(processor, "do_resize") else {}
        yield from _if_more(taken_by(model, processor(image, return_tensors="pt", **options)), example)
    if {"input_values", "input_features"} & example.keys() and home_of(source, FEATURE_EXTRACTOR):
        extractor = preprocessor_of(source, FEATURE_EXTRACTOR)
        second = np.sin(np.arange(rate := extractor.sampling_rate, dtype=np.float32))
        yield from _if_more(taken_by(model, extractor(second, sampling_rate=rate, return_tensors="pt")), example)


def _if_more(given: Inputs, example: Inputs) -> Iterator[tuple[str, Tensor]]:
    """All of them then, since their shapes go together."""
    if given.keys() - example.keys():
        yield from given.items()


def _with_an_image(source: Source) -> Mapping[str, object]:
    processor, image = preprocessor_of(source, PROCESSOR), Image.linear_gradient("L").resize((_SIDE, _SIDE))
    return processor(text=f"{processor.image_token} a", images=[image.convert("RGB")], return_tensors="pt")
