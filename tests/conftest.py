import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from quant.cli.app import run

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

os.environ["GIT_ALLOW_PROTOCOL"] = "file"  # no test may fetch llama.cpp itself

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return invoke
