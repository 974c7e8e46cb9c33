"""Runs that overlap, are refused or are stopped harm nothing, and leave nothing."""

import contextvars
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import quant
from quant.execution import digests
from quant.outputs import cache
from tests import zoo

WEIGHTS_ONLY = {"skip": [], "activations": "none"}

STOPPED = """
import os, sys, torch, quant
from quant.execution import shelf
from quant.writers.checkpoint import CheckpointWriter
from tests import zoo

def stop(*_):
    os.kill(os.getpid(), int(sys.argv[1]))

shelf.MAX_BYTES_IN_MEMORY = 0
model, batches = zoo.llama()[0], [zoo.tokens() for _ in range(15)]
quant.rounding.side_by_side.Comparison.add = stop  # with a staged result, rounded weights and activations on disk
quant.quantize(model, batches, sys.argv[2], "int8")
"""


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(64, 64), nn.LayerNorm(64))), nn.Linear(64, 10))


def batches():
    return list(torch.randn(6, 16, 64, generator=torch.Generator().manual_seed(0)))


def once_written(action):
    """A `tell` that acts between the writing and the check, as another process might."""
    return lambda remark: remark.startswith("Wrote") and contextvars.Context().run(action)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_runs_that_share_a_cache_each_judge_their_own_file(tmp_path, monkeypatch):
    monkeypatch.setattr("quant.tuning.search.CHEAP_MACS", 0)
    monkeypatch.setattr(cache, "MAX_BYTES", 0)  # so the other run removes all that it finds there

    def run(seed, **options):
        options |= {"weight_bits": 3, "cache": tmp_path / "cache"}
        return quant.quantize(mlp(seed), batches(), tmp_path / str(seed), WEIGHTS_ONLY, **options)

    outcome = run(0, tell=once_written(lambda: run(1)))
    real = quant.evaluate(mlp(), quant.load(outcome.path, mlp(), batches()[0]), batches()[1::3])
    assert outcome.evaluation.damage == pytest.approx(real.damage, rel=1e-3)


def test_a_second_run_on_the_same_output_is_refused_and_the_first_goes_on(tmp_path):
    refusals = []

    def second():
        with pytest.raises(quant.QuantplanError, match="Another run is writing") as refusal:
            quant.quantize(mlp(1), batches(), tmp_path / "out")
        refusals.append(refusal)

    quant.quantize(mlp(), batches(), tmp_path / "out", tell=once_written(second))
    quant.quantize(mlp(), batches(), tmp_path / "alone")
    assert refusals
    assert len({(tmp_path / each / "quantized.safetensors").read_bytes() for each in ("out", "alone")}) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_a_stopped_run_leaves_nothing_or_the_next_one_clears_it(tmp_path, temporary, stop):
    command = [sys.executable, "-c", STOPPED, str(int(signal.Signals[stop])), tmp_path / "out"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | {"TMPDIR": str(temporary)}, capture_output=True)
    assert done.returncode == -signal.Signals[stop], done.stderr
    left = [name for name in files_in(tmp_path) if "quantplan" in name]
    if stop == "SIGTERM":
        assert not left
        return
    assert {name.split("/")[0] for name in left} == {".out.quantplan", "temporary"}
    quant.quantize(mlp(), batches(), tmp_path / "out")
    assert [name for name in files_in(tmp_path) if "quantplan" in name] == ["out/.quantplan.json"]


def test_a_refused_goal_leaves_only_scores(tmp_path, temporary):
    recipe = WEIGHTS_ONLY | {"rules": [{"match": "0", "weights": {"bits": 2}}]}
    with pytest.raises(quant.QuantplanError, match="No plan keeps"):
        quant.quantize(mlp(), batches(), tmp_path / "out", recipe, max_kl=1e-6, cache=tmp_path / "cache")
    assert [Path(name).suffix for name in files_in(tmp_path)] == [".jsonl"]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_the_cache_loses_our_oldest_files_past_its_bound_and_no_others(tmp_path, monkeypatch):
    (tmp_path / "mine.jsonl").write_bytes(bytes(10**6))
    quant.tune(mlp(), batches(), weight_bits=5, cache=tmp_path)
    [old] = set(tmp_path.iterdir()) - {tmp_path / "mine.jsonl"}
    os.utime(old, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 1.5 * old.stat().st_size)
    quant.tune(mlp(1), batches(), weight_bits=5, cache=tmp_path)
    assert not old.exists() and (tmp_path / "mine.jsonl").exists() and len(os.listdir(tmp_path)) == 2


def scaled(gain=1, dilation=1, window=2, activation=torch.relu):
    torch.manual_seed(0)

    def forward(self, x):
        features = activation(self.a(x) * self.settings.gain).roll(self.config["window"], -1)
        return self.b(features).mean(-1)

    convolutions = {"a": nn.Conv1d(4, 16, 3), "b": nn.Conv1d(16, 8, 3, dilation=dilation)}
    return zoo.Lambda(forward, settings=SimpleNamespace(gain=gain), config={"window": window}, **convolutions)


@pytest.mark.parametrize("change", ["nothing", "gain", "dilation", "window", "activation", "data", "our code"])
def test_kept_work_serves_only_the_very_same_work(tmp_path, monkeypatch, change):
    data, told = list(torch.randn(9, 2, 4, 16)), []

    def interrupt():
        raise KeyboardInterrupt

    def run(model, tell):
        quant.quantize(model, data, tmp_path / "out", weight_bits=5, cache=tmp_path / "cache", tell=tell)

    with pytest.raises(KeyboardInterrupt):
        run(scaled(), once_written(interrupt))
    if change == "data":
        data[-1][0, 0, 0] += 1
    if change == "our code":
        monkeypatch.setattr(digests, "_our_code", lambda: "another version")
    settings = {"gain": 8, "dilation": 2, "window": 3, "activation": torch.tanh}
    run(scaled(**{change: settings[change]} if change in settings else {}), told.append)
    assert ("Going on from an interrupted run." in told) == (change == "nothing")
    assert len(os.listdir(tmp_path / "cache")) == (1 if change == "nothing" else 2)
    assert sorted(os.listdir(tmp_path)) == ["cache", "out"]
