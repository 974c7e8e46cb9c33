import re

import pytest

import quant
from quant.pipeline import forecast
from tests import zoo

RECIPE = {"activations": "none", "weights": {"bits": 4, "rounding": "gptq"}}


@pytest.fixture
def foretold(tmp_path):
    def run(batches=6, **options):
        said, data = [], [zoo.tokens(32, 2) for _ in range(batches)]
        outcome = quant.quantize(
            zoo.llama()[0], data, tmp_path / "out", RECIPE, cache=False, tell=said.append, **options
        )
        return [each for each in said if each.startswith("The rest should take")], outcome

    return run


def test_a_short_run_is_not_foretold(foretold):
    assert foretold()[0] == []


def test_a_long_run_is_foretold_once_by_its_work(foretold, monkeypatch):
    monkeypatch.setattr(forecast, "_LEAST_MACS", 0)
    monkeypatch.setattr(forecast, "_macs_per_second", lambda device: 1e5)

    def minutes(**options):
        [text], _ = foretold(**options)
        assert ("--quick" in text) != options.get("quick", False)
        return int(re.search(r"about (\d+) min", text)[1])

    assert minutes(quick=True) < minutes() < minutes(batches=24)
    assert minutes() < minutes(weight_bits=16)
    [text], _ = foretold(size=40_000)
    assert "needs about 80.0 kB" in text
