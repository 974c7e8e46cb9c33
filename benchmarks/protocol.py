"""How every benchmark evaluates a model: which data, prepared how, and scored how.

`data` is a folder with `images/{eval,calib}/CLASS.jpg`, `sst2/{dev,calib}.tsv` and `wikitext2/{test,calib}.txt`.
"""

import argparse
import csv
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from analyzer.capture.inputs import read_example, tensors_in
from quant.rounding.rounded import QuantizedModel
from quant.runtime.runners import Decoding, running
from quant.sources.models.loading import Source, load_model

MODELS = {
    "resnet18": ("timm/resnet18.a1_in1k", "images"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sentences"),
    "distilgpt2": ("distilbert/distilgpt2", "text"),
    "resnet50": ("timm/resnet50.a1_in1k", "images"),
    "vit": ("google/vit-base-patch16-224", "images"),
    "gpt2": ("openai-community/gpt2", "text"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text"),
}
CALIBRATION_SAMPLES = 64
CALIBRATION_TOKENS = 1024
EVALUATION_TOKENS = 8192
WINDOW = 256
CROP = 224


@dataclass(frozen=True)
class Score:
    quality: float  # accuracy in percent, or perplexity
    predictions: Tensor

    def agreement(self, other: "Score") -> float:
        return 100 * (self.predictions == other.predictions).double().mean().item()


@dataclass(frozen=True)
class Task:
    """Every batch holds one sample, so there is no padding."""

    source: Source
    calibration: list[Any]
    evaluation: list[Any]
    labels: list[Tensor] | None  # None for a language model, whose labels are its next tokens

    @property
    def metric(self) -> str:
        return "accuracy" if self.labels else "perplexity"

    def logits(self, model: Callable[..., Any]) -> list[Tensor]:
        """One (predictions, classes) matrix per batch, from anything that is called as the model is."""
        with torch.no_grad():
            return [tensors_in(read_example(batch)(model))[0].flatten(0, -2) for batch in self.evaluation]

    def simulated_logits(self, prepared: torch.nn.Module) -> list[Tensor]:
        """The same of a prepared model, with each weight rounded once and not at every call."""
        model = QuantizedModel.of(prepared)
        with running(Decoding(model.quantization, model.weight)):
            return self.logits(prepared)

    def score(self, logits: list[Tensor]) -> Score:
        predictions = torch.cat([each.argmax(-1) for each in logits])
        if self.labels:
            return Score(100 * (predictions == torch.cat(self.labels)).double().mean().item(), predictions)
        pairs = zip(logits, self.evaluation, strict=True)
        losses = [torch.nn.functional.cross_entropy(each[:-1], batch["input_ids"][0, 1:]) for each, batch in pairs]
        return Score(math.exp(torch.stack(losses).mean().item()), predictions)


def mean_kl(reference: list[Tensor], logits: list[Tensor]) -> float:
    """Per prediction, in nats."""
    total = sum(
        torch.nn.functional.kl_div(b.log_softmax(-1), a.log_softmax(-1), reduction="sum", log_target=True).item()
        for a, b in zip(reference, logits, strict=True)
    )
    return total / sum(map(len, reference))


def start(description: str | None) -> argparse.Namespace:
    """Reads the `parts` to run and the folder of `data`, and sets up a quiet run on one thread."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    return arguments


def load_task(name: str, data: Path, images: int = CALIBRATION_SAMPLES) -> Task:
    """One of MODELS, with its data."""
    model_id, kind = MODELS[name]
    source = load_model(model_id)
    return {"images": partial(_images, count=images), "sentences": _sentences, "text": _text}[kind](source, Path(data))


def _images(source: Source, data: Path, count: int) -> Task:
    if source.library == "timm":
        mean, std = (source.model.pretrained_cfg[key] for key in ("mean", "std"))
    else:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(source.name)
        mean, std = processor.image_mean, processor.image_std

    def read(path: Path) -> Any:
        with Image.open(path) as image:
            left, top = ((side - CROP) // 2 for side in image.size)
            pixels = np.array(image.convert("RGB").crop((left, top, left + CROP, top + CROP)), np.float32)
        tensor = ((torch.from_numpy(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)
        batch = tensor[None].contiguous()
        return batch if source.library == "timm" else {"pixel_values": batch}

    calibration, evaluation = (sorted((data / "images" / part).iterdir()) for part in ("calib", "eval"))
    labels = [torch.tensor([int(path.stem)]) for path in evaluation]
    return Task(source, [*map(read, calibration[:count])], [*map(read, evaluation)], labels)


def _sentences(source: Source, data: Path) -> Task:
    encode = _encoder(source)

    def rows(name: str) -> list[dict[str, str]]:
        with open(data / "sst2" / name, encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    calibration, evaluation = rows("calib.tsv")[:CALIBRATION_SAMPLES], rows("dev.tsv")
    batches = ([_inputs(source, encode(row["sentence"])) for row in part] for part in (calibration, evaluation))
    return Task(source, next(batches), next(batches), [torch.tensor([int(row["label"])]) for row in evaluation])


def _text(source: Source, data: Path) -> Task:
    encode = _encoder(source)

    def windows(name: str, tokens: int) -> list[Any]:
        text = (data / "wikitext2" / name).read_text(encoding="utf-8")[: 16 * tokens]
        return [_inputs(source, ids) for ids in encode(text)[:, :tokens].split(WINDOW, 1)]

    return Task(source, windows("calib.txt", CALIBRATION_TOKENS), windows("test.txt", EVALUATION_TOKENS), None)


def _encoder(source: Source) -> Callable[[str], Tensor]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source.name)
    return lambda text: tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]


def _inputs(source: Source, ids: Tensor) -> dict[str, Any]:
    """Laid out as the model's example is."""
    known = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    return {name: known.get(name, value) for name, value in source.example.items()}
