"""A run with a size does each costly thing as seldom as it can."""

import sys
from collections import Counter

import pytest

import analyzer
import quant
from quant.execution.copies import copy_model
from quant.execution.digests import HashingReader
from quant.rounding.calibrator import Calibrator
from quant.sources.models.shards import Shards
from quant.transforms.pipeline import replay_on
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


@pytest.mark.parametrize("is_cheap", [True, False])
@pytest.mark.parametrize(("format", "size"), [("gguf", 90_000), ("onnx", 330_000)])
def test_counts(calls, tmp_path, monkeypatch, format, size, is_cheap):
    model, batches = language_model(), windows(18)
    model.save_pretrained(tmp_path / "model")
    options = options_for(format, model, tmp_path)
    quant.writers.FILE_FORMATS[format].writer  # noqa: B018
    if not is_cheap:
        monkeypatch.setattr("quant.tuning.search.CHEAP_MACS", 0)
    captures, copies, replays = calls(analyzer.capture), calls(copy_model), calls(replay_on)
    hashes, reads = calls(HashingReader.model_digest, HashingReader), calls(Shards.read, Shards)
    rounded_plans, start = [], Calibrator.__init__

    def started(self, quantization, *others):
        rounded_plans.append(settings_in(quantization.plan))
        start(self, quantization, *others)

    monkeypatch.setattr(Calibrator, "__init__", started)

    outcome = quant.quantize(str(tmp_path / "model"), batches, **options, size=size)
    print(len(captures), len(copies), len(replays), Counter(name for _, name in reads), len(rounded_plans))
    assert outcome.size <= size and outcome.evaluation.verdict == "kept"
    assert 1 <= len(captures) <= 2
    assert (len(copies), len(hashes), len(replays)) == (1, 1, int(format == "onnx"))
    assert max(Counter(name for _, name in reads).values(), default=1) <= 7
    assert rounded_plans.count(settings_in(outcome.plan)) == 1


def settings_in(plan):
    return {name: (layer.weight, layer.input) for name, layer in plan.layers.items() if layer.quantized}
