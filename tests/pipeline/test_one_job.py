"""A run with a size does each costly thing as seldom as it can."""

import sys
from collections import Counter

import pytest
import torch

import quant
from analyzer.capture.run import Run
from quant.execution.copies import copy_model
from quant.execution.digests import HashingReader
from quant.execution.driver import Driver
from quant.rounding import quantized_lane
from quant.rounding.calibrator import Calibrator
from quant.runtime.runners import _CHOSEN, Float
from quant.sources.models.shards import Shards
from quant.transforms.pipeline import replay_on
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.pipeline.formats import language_model, options_for, windows


@pytest.fixture
def calls(monkeypatch):
    """Gives a list that gets the arguments of each call of a function, under whatever name it was imported."""

    def watch(function, owner=None):
        seen = []

        def watched(*args, **kwargs):
            seen.append(args)
            return function(*args, **kwargs)

        modules = [module for name, module in sys.modules.items() if name.split(".")[0] in ("quant", "analyzer")]
        for each in [owner] if owner else modules:
            if vars(each).get(function.__name__) is function:
                monkeypatch.setattr(each, function.__name__, watched)
        return seen

    return watch


@pytest.fixture
def rounded_plans(monkeypatch):
    settings, add_plan = [], Calibrator.add_plan

    def added(self, rounded):
        settings.append(settings_in(self._quantization.plan))
        add_plan(self, rounded)

    monkeypatch.setattr(Calibrator, "add_plan", added)
    return settings


@pytest.fixture(params=["cheap", "costly"])
def counted(request, calls, rounded_plans, monkeypatch):
    """Runs `quantize`, and holds it to the counts that every format has."""
    if request.param == "costly":
        monkeypatch.setattr("quant.tuning.search.CHEAP_MACS", 0)

    def run(*arguments, size, **options):
        captures, copies = calls(Run.finish, Run), calls(copy_model)
        hashes = calls(HashingReader.model_digest, HashingReader)
        outcome = quant.quantize(*arguments, size=size, **options)
        assert outcome.size <= size and outcome.evaluation.verdict == "kept"
        assert len(captures) in (1, 2)
        assert (len(copies), len(hashes), rounded_plans.count(settings_in(outcome.plan))) == (1, 1, 1)
        return outcome

    return run


def test_gguf_from_disk(counted, calls, tmp_path, monkeypatch):
    monkeypatch.setattr("quant.writers.gguf.check.installed_version", lambda: None)  # decoding has more to read
    model, reads = language_model(), calls(Shards.read, Shards)
    model.save_pretrained(tmp_path / "model")
    counted(str(tmp_path / "model"), windows(18), **options_for("gguf", model, tmp_path), size=105_000)
    assert max(Counter(name for _, name in reads).values()) <= 7


def test_a_second_size_adds_no_float_run_of_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr("quant.tuning.search.CHEAP_MACS", 0)
    monkeypatch.setattr("quant.tuning.allocator._CLEAR_LEAD", 0)  # or a uniform plan may be worth a run
    model, batches, visit, float_runs = language_model(), windows(18), Driver.visit, []
    options = options_for("gguf", model, tmp_path) | {"output": tmp_path / "{size}.gguf"}

    def visited(self, block, *others, **keywords):
        float_runs[-1] += (
            block is not self.blocks[-1]
            and isinstance(_CHOSEN.get(), Float)
            and not isinstance(_CHOSEN.get(), quantized_lane._Run)
        )
        return visit(self, block, *others, **keywords)

    monkeypatch.setattr(Driver, "visit", visited)
    for sizes in ([105_000], [105_000, 120_000]):
        float_runs.append(0)
        quant.quantize(model, batches, size=sizes, **options)
    assert float_runs[0] == float_runs[1] > 0


@needs_sound_exporter
def test_onnx_with_a_transform(counted, calls, tmp_path):
    replays, batches = calls(replay_on), list(torch.randn(9, 4, 3, 8, 8))
    outcome = counted(zoo.residual()[0], batches, tmp_path / "model.onnx", size=36_000, cache=False)
    assert (len(replays), [each.name for each in outcome.plan.transforms]) == (1, ["fold_batchnorm"])
    assert outcome.size == outcome.path.stat().st_size


def settings_in(plan):
    return {name: (layer.weight, layer.input) for name, layer in plan.layers.items() if layer.quantized}
