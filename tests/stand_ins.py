"""Small models with random weights, and made-up data, under the names that the guides use.

A model is a folder whose path is its id on the hub, so a guide's command finds it and downloads nothing.
"""

import random

import numpy as np
import torch
from PIL import Image

from tests import zoo
from tests.sources.support import WORDS, with_tokenizer


def _llama():
    from tests import llama_cpp

    with torch.random.fork_rng():
        torch.manual_seed(0)  # the base must have the folder's weights
        return llama_cpp.build("llama", num_hidden_layers=11)  # so that `layers.1.*` matches too much


def chat_model(path):
    with_tokenizer(path, _llama, chat_template="{% for turn in messages %}{{ turn.content }}{% endfor %}")


def adapter(path):
    """With a stand-in for llama.cpp's checkout beside it."""
    import peft

    from tests import llama_cpp

    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    model = _llama()[0]
    model.name_or_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    (tuned := peft.get_peft_model(model, settings)).save_pretrained(path)
    llama_cpp.stand_in_checkout("llama.cpp", tuned.merge_and_unload())


def text_classifier(path):
    with_tokenizer(
        path, lambda: zoo.language("DistilBertForSequenceClassification", num_hidden_layers=3, hidden_dim=256)
    )


def detector(path):
    """It has DETR's inputs and outputs, and far fewer ops to export."""
    from transformers import DetrImageProcessor

    model, _ = zoo.language("YolosForObjectDetection", num_hidden_layers=1, image_size=[320, 320], patch_size=64)
    model.class_labels_classifier.layers[-1].bias.data[0] = 5  # so that it finds something
    model.save_pretrained(path)
    DetrImageProcessor().save_pretrained(path)


def small_timm_model(name, pretrained):
    from torch import nn

    layers = nn.Conv2d(3, 8, 16, 16), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(*layers, nn.Linear(8, 10))
        model[0].reset_parameters()
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": (3, 224, 224)}
    return model


def images(path):
    path.mkdir()
    for number in range(14):
        pixels = np.random.default_rng(number).integers(256, size=(40, 48, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path / f"{number}.jpg")


def _sentences(count):
    choose = random.Random(0).choices
    return [" ".join(choose(WORDS[1:8], k=8)) for _ in range(count)]


def running_text(path):
    path.write_text("\n".join(_sentences(800)))


def table_of_text(path):
    path.write_text(
        "sentence\tlabel\n" + "".join(f"{text}\t{number % 2}\n" for number, text in enumerate(_sentences(16)))
    )


STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": chat_model,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": text_classifier,
    "facebook/detr-resnet-50": detector,
    "my-adapter/": adapter,
    "images/": images,
    "unseen/": images,
    "calib.txt": running_text,
    "reviews.tsv": table_of_text,
}
