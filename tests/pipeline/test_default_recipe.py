import pytest
import torch
from torch import nn

from analyzer import analyze, capture
from quant.pipeline.default_recipe import default_recipe
from quant.writers import FILE_FORMATS


@pytest.mark.parametrize(("width", "recipe"), [(1, "onnx-cnn"), (64, "onnx-mixed"), (1024, "onnx-transformer")])
def test_convolutions_stay_in_float_only_if_they_do_little_of_the_work(width, recipe):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, width))
    facts = analyze(capture(model, torch.randn(1, 3, 4, 4), "eager"))
    assert default_recipe(facts, FILE_FORMATS["onnx"])[0] == recipe
