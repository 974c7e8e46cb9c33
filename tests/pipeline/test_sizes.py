"""Several sizes from one run."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import quant
from tests.llama_cpp import stand_in_checkout
from tests.pipeline.formats import language_model, options_for, windows
from tests.sources.support import with_tokenizer
from tests.stand_ins import running_text


@pytest.mark.parametrize("kind", ["gguf", "inputs", "outputs"])
def test_each_is_what_a_run_of_its_own_writes(kind, tmp_path, monkeypatch):
    """With quantizers for inputs and outputs too, which the plans do not have in the same places."""
    monkeypatch.setattr("quant.tuning.search.CHEAP_MACS", 0)
    monkeypatch.setattr("quant.tuning.allocator._CLEAR_LEAD", 0)
    model, batches, suffix = language_model(), windows(), ""
    if kind == "gguf":
        sizes, options, suffix = [125_000, 100_000], {"base": options_for(kind, model, tmp_path)["base"]}, ".gguf"
    elif kind == "inputs":
        sizes, options = [170_000, 500_000], {"recipe": {"extends": "w8a8", "activations": {"balance": 0.5}}}
    else:
        convolutions = (each for _ in range(4) for each in (nn.Conv2d(32, 32, 3), nn.ReLU()))
        model, batches = nn.Sequential(*convolutions).eval(), list(torch.randn(9, 4, 32, 12, 12))
        sizes, options = (
            [125_000, 60_000],
            {"recipe": {"extends": "int8", "target": "onnxruntime"}, "format": "quantplan"},
        )

    together = quant.quantize(
        model, batches, tmp_path / "all" / f"{{size}}{suffix}", size=sizes, cache=False, **options
    )
    assert together[0].evaluation.damage != together[1].evaluation.damage
    for size, outcome in zip(sizes, together, strict=True):
        alone = quant.quantize(model, batches, tmp_path / f"alone-{size}{suffix}", size=size, cache=False, **options)
        assert outcome.path == tmp_path / "all" / f"{size}{suffix}" and outcome.size <= size
        assert (
            len(
                {
                    (each.path if suffix else each.path / "quantized.safetensors").read_bytes()
                    for each in (outcome, alone)
                }
            )
            == 1
        )
        assert outcome.evaluation == alone.evaluation


@pytest.fixture
def command(cli, tmp_path):
    model = language_model()
    with_tokenizer(tmp_path / "model", lambda: (model,))
    running_text(tmp_path / "calib.txt")
    stand_in_checkout("llama.cpp", model)
    options = "--converter", "llama.cpp", "--data", "calib.txt", "--samples", 8, "--length", 16, "--cache", "cache"
    return lambda *arguments: cli("quantize", "model", *options, *arguments)


def test_the_command_converts_once_and_makes_the_folder(command):
    sizes = "--size", "100kB", "--size", "0.13MB"
    result = command(*sizes, "--card", "out/README.md", "-o", "out/m-{size}.gguf", "--json", "out/figures.json")
    assert result.status == 0, result.err
    figures = json.loads(Path("out/figures.json").read_text())["results"]
    assert [each["path"] for each in figures] == ["out/m-100kB.gguf", "out/m-0.13MB.gguf"]
    assert all(f"({os.path.getsize(each['path']):,} bytes)" in Path("out/README.md").read_text() for each in figures)
    assert Path("llama.log").read_text().split() == ["--vocab-only", "all"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size 1MB --size 2MB -o out.gguf", "Put {size} in -o"),
        ("--size 1MB --size 1MB -o out/{size}.gguf", "1MB is given twice"),
        ("-o out/{size}.gguf", "Add --size"),
        ("--size 1MB --size 1kB -o out/{size}.gguf", "No plan reaches a size of 1000 bytes"),
        ("--size 1MB --size big -o out/{size}.gguf", "Cannot read the size 'big'"),
        ("--weight-bits 5 --weight-bits 6 -o out.gguf", "--weight-bits is given twice"),
        ("--card out.gguf -o out.gguf", "both name"),
        ("--card out.md --json out-chart.png -o out.gguf", "both name"),
        ("--card calib.txt -o out.gguf", "it is the data itself"),
        ("--card model -o out.gguf", "model"),
    ],
)
def test_what_is_refused_leaves_nothing(command, arguments, message, tmp_path):
    result = command(*arguments.split())
    assert result.status == 2 and message in result.err and not list(tmp_path.glob("*out*"))
