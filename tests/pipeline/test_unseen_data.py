"""What the check calls unseen, calibration has not seen."""

from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import quant
from analyzer.capture.inputs import read_example
from quant.execution.division import divide

MODEL = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)).eval()


@given(st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=6), min_size=1, max_size=9))
def test_no_sample_is_on_both_sides_however_the_data_repeats(numbers):
    batches = [read_example(torch.tensor(each).float()[:, None].expand(-1, 4)) for each in numbers]
    samples = divide(batches, MODEL, lambda batch: True)
    fit, aside = ({int(row[0]) for batch in part for row in batch.args[0]} for part in samples[:2])
    assert fit and fit.isdisjoint(aside)
    assert fit | aside == {number for each in numbers for number in each}


@pytest.mark.parametrize(
    ("batches", "is_unseen"),
    [
        (lambda: list(torch.randn(4, 1, 4)) * 6, False),
        (lambda: [torch.randn(96, 4)], True),
        (lambda: list(torch.randn(9, 4, 4)) * 2, True),
    ],
    ids=["four samples again and again", "one large batch", "two epochs"],
)
def test_the_outcome_says_what_it_was_checked_on(tmp_path, batches, is_unseen):
    outcome = quant.quantize(MODEL, batches(), tmp_path / "out", "int8")
    assert ("data that calibration did not see" in str(outcome)) == is_unseen
    assert ("the calibration data" in str(outcome)) != is_unseen


def test_a_loader_is_read_only_as_far_as_the_samples_need(tmp_path):
    drawn = count()

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.randn(4), next(drawn)) for _ in count())

    quant.quantize(MODEL, DataLoader(Endless(), batch_size=4), tmp_path / "out", "int8", samples=16)
    assert next(drawn) == 24


def test_a_generator_may_refill_one_tensor(tmp_path):
    batches, one = [torch.randn(8, 4) * size for size in (9, 1, 1, 1, 1, 1)], torch.empty(8, 4)
    given = {"list": batches, "refilled": (one.copy_(batch) for batch in batches)}
    for name, data in given.items():
        quant.quantize(MODEL, data, tmp_path / name, {"skip": []})
    assert len({(tmp_path / name / "quantized.safetensors").read_bytes() for name in given}) == 1
