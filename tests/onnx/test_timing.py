import time

import pytest

from quant.writers.onnx.timing import relative_times


def test_a_clock_that_moves_in_large_steps_still_gives_the_ratio(monkeypatch):
    now = [0.0]

    def clock():
        now[0] += 1e-5
        return now[0] // 0.015625 * 0.015625

    def run(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "process_time", clock)
    assert relative_times([0.005, 0.002], [run], 5) == pytest.approx([1, 0.4], abs=0.02)
