from pathlib import Path
from typing import Annotated

import pytest
import typer

from quant import QuantplanError
from quant.cli.guard import GuardedCommand

FILES = {
    "own/code.py": "",
    "weights.pt": "",
    "base.gguf": "",
    "plan.yaml": "",
    "mine.yaml": "extends: own/parent.yaml",
    "own/parent.yaml": "extends: int8",
    "hf/config.json": "",
    "hf/model.safetensors": "",
    "hf/graph.png": "",
    "hf/plan.yaml": "",
    "images/cats/1.png": "",
    "onnx/model.onnx": "",
    "result/plan.yaml": "",
    "locked/plan.yaml": "",
    "gguf": "",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A command that knows nothing of the guard. True if it got to run."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("link.pt").symlink_to("weights.pt")
    Path("twin.pt").hardlink_to("weights.pt")
    Path("locked/plan.yaml").chmod(0o444)
    app = typer.Typer()

    @app.command(cls=GuardedCommand)
    def command(
        model: str,
        output: Annotated[Path, typer.Option("-o", "--output")],
        summary: Annotated[Path | None, typer.Option("--json")] = None,
        kind: Annotated[str, typer.Option("--format", metavar="onnx|gguf")] = "",
        checkpoint: Path | None = None,
        base: Path | None = None,
        plan: Path | None = None,
        recipe: str = "int8",
        data: str = "",
    ):
        return True

    return lambda line: app(line.split(), standalone_mode=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("own/code.py:make -o own/code.py", "the model itself"),
        ("hf --data own.code:batches -o own/../own/code.py", "the data itself"),
        ("hf --checkpoint weights.pt -o link.pt", "the checkpoint itself"),
        ("hf --checkpoint weights.pt -o twin.pt", "the checkpoint itself"),
        ("hf --base base.gguf -o base.gguf", "the base itself"),
        ("hf --plan plan.yaml -o new --json plan.yaml", "the plan itself"),
        ("hf --recipe mine.yaml -o own/parent.yaml", "the recipe itself"),
        ("hf -o new --json hf/config.json", "part of the model"),
        ("hf/config.json -o hf/model.safetensors", "part of the model"),
        ("hf --data images -o images/cats/1.png", "part of the data"),
        ("hf -o hf", "a folder of its own"),
        ("hf --plan result/plan.yaml -o result", "a folder of its own"),
        ("hf --recipe mine.yaml -o .", "plan.yaml there could be lost"),
        ("hf -o new.json --json ./new.json", "both name"),
        ("hf -o locked/plan.yaml", "read-only"),
        ("hf -o locked", "read-only"),
        ("hf -o nowhere/plan.yaml", "no folder"),
        ("hf --data images --data=own -o new", "more than once"),
    ],
)
def test_what_would_be_lost_is_refused(line, message, run):
    with pytest.raises(QuantplanError, match=message):
        run(line)


@pytest.mark.parametrize(
    "line",
    [
        "hf -o hf/plan.yaml",
        "hf -o hf/graph.png",
        "hf -o hf/quantized",
        "hf --plan plan.yaml -o result --json result/summary.json",
        "hf -o new --json new/summary.json",
        "hf --format onnx -o onnx",
        "hf --format gguf -o gguf",
    ],
)
def test_earlier_results_may_be_replaced(line, run):
    assert run(line)


def test_the_real_commands_are_guarded(cli):
    Path("mine.yaml").write_text("weights: {bits: 4}")
    assert cli("plan", "tests.zoo:residual", "-r", "mine.yaml", "-o", "mine.yaml").status == 2
    assert Path("mine.yaml").read_text() == "weights: {bits: 4}"
