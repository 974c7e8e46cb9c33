"""Range claims about random programs, against what the layers really read: at other sizes, and on later calls."""

import os
from collections import defaultdict

import pytest
import torch

from analyzer import analyze, capture
from tests.analyzer.programs import LENGTH, WIDTH, random_program

PROGRAMS = int(os.environ.get("QUANTPLAN_RANDOM_PROGRAMS", "100"))
OTHER_SIZES = [(1, LENGTH), (3, 7), (2, 1), (2, 9), (1, 5), (3, 2)]


def real_inputs(model):
    seen = defaultdict(list)
    for name, layer in model.readers.named_children():
        layer.register_forward_pre_hook(
            lambda _, args, name=name: seen[f"readers.{name}"].append(args[0].flatten() + 0)
        )
    with torch.no_grad():
        for call, size in enumerate(OTHER_SIZES):
            model(torch.randn(*size, WIDTH) * 10 ** (call % 3) + (-1) ** call)
    return {name: values[values.isfinite()] for name, parts in seen.items() for values in [torch.cat(parts)]}


@pytest.mark.parametrize("frontend", ["jit", "eager"])
def test_no_claim_is_false(frontend):
    claims = 0
    for seed in range(PROGRAMS):
        torch.manual_seed(seed)
        model = random_program(seed)
        # `auto` is the tracer where that works, and there are programs that it cannot record.
        facts = analyze(capture(model, torch.randn(1, LENGTH, WIDTH), frontend.replace("jit", "auto")))
        for name, values in real_inputs(model).items():
            proved = facts.input_range(name)
            claims += proved.single_sided
            low = 0 if proved.single_sided and proved.low < 1e-5 else proved.low - 1e-5 * (1 + abs(proved.low))
            high = proved.high + 1e-5 * (1 + abs(proved.high))
            assert ((low <= values) & (values <= high)).all(), f"seed {seed}: {name} in {proved}?\n{model.source}"
    assert claims > PROGRAMS  # claiming nothing would be sound too
