"""Runs a GGUF file on llama.cpp, through the optional llama-cpp-python."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from torch import Tensor, nn

from analyzer.capture.inputs import Arguments

from ...sources.data.tokens import are_text_alone, tokens_of
from ...sources.models.source import generates
from ..worker import CannotRun, Worker


def installed_version() -> str | None:
    try:
        return version("llama-cpp-python")
    except PackageNotFoundError:
        return None


def can_judge(model: nn.Module, batches: Sequence[Arguments]) -> bool:
    """Whether the model continues text, and the batches are text alone."""
    return generates(model) and are_text_alone(model, batches)


@contextmanager
def on_llama_cpp(
    path: Path, model: nn.Module, batches: Sequence[Arguments]
) -> Iterator[Callable[[Arguments], dict[str, Tensor]]]:
    """Gives a function from a batch without padding to the file's logits."""
    needed = model.get_output_embeddings().weight.shape[0]  # type: ignore[operator]
    longest = max(tokens_of(model, batch).shape[-1] for batch in batches)
    command = [sys.executable, Path(__file__).with_name("llama_worker.py"), path, torch.get_num_threads(), longest]
    with Worker(command) as worker:
        requests, replies = worker.requests, worker.replies

        def run(batch: Arguments) -> dict[str, Tensor]:
            tokens = tokens_of(model, batch)
            logits = torch.empty(*tokens.shape, vocabulary)
            for row, values in zip(tokens.tolist(), logits, strict=True):
                with suppress(BrokenPipeError):  # the short reply tells of that
                    requests.write(json.dumps(row).encode() + b"\n")
                    requests.flush()
                if replies.readinto(values.numpy().data.cast("B")) != values.nbytes:  # type: ignore[attr-defined]
                    raise worker.failure()
            return {"logits": logits[..., :needed]}

        if not (vocabulary := int(replies.readline() or 0)):
            raise worker.failure()
        if vocabulary < needed:
            raise CannotRun(f"it has {vocabulary:,} tokens, and the model {needed:,}")
        yield run
