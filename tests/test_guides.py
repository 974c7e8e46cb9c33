"""Follows each guide from top to bottom, on stand-ins for its models and data.

A block with a `title="NAME"` is saved as that file. Python blocks and `quantplan` commands are run, and the
output that a guide shows must be worded as the real one is.
"""

import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.marks import needs_sound_exporter
from tests.stand_ins import STAND_INS, small_timm_model

GUIDES = sorted((Path(__file__).parents[1] / "docs" / "guides").glob("*.md"))
BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def commands_in(block):
    """The arguments of each `quantplan` command, with the output that is shown under it."""
    for part in re.split(r"^\$ |^(?=quantplan )", block.replace("\\\n", " "), flags=re.MULTILINE):
        command, _, shown = part.partition("\n")
        if command.startswith("quantplan "):
            yield shlex.split(command, comments=True)[1:], shown


def wording(line):
    """Of a row of a table its label, and of a sentence its start, since stand-ins have other layers and figures."""
    start = re.split(r"(?<=\S)  +|\.\.\.|,|;", line.strip())[0]
    return re.sub(r"\d[\d.]*( [kM]B)?", "0", start)


def expected_status(arguments, shown):
    return int(arguments[0] == "diff" or bool(re.search(r"^\d+ findings? in ", shown, re.MULTILINE)))


def as_a_case(guide):
    return pytest.param(guide, id=guide.stem, marks=[needs_sound_exporter] if guide.stem == "training" else [])


@pytest.mark.parametrize("guide", [as_a_case(guide) for guide in GUIDES])
def test_guide(guide, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMA_CPP", "llama.cpp")
    text = guide.read_text()
    if "timm.create_model" in text:
        monkeypatch.setattr("timm.create_model", small_timm_model)
    for name, make in STAND_INS.items():
        if name in text:
            make(Path(name))

    commands_run, variables = 0, {}
    for language, title, block in BLOCK.findall(text):
        if title:
            Path(title).write_text(block)
        elif language == "python":
            exec(block, variables)
        for arguments, shown in commands_in(block):
            result = cli(*arguments)
            assert result.status == expected_status(arguments, shown), f"{arguments}\n{result.out}{result.err}"
            printed = [wording(line) for line in f"{result.out}\n{result.err}".splitlines()]
            for line in shown.splitlines():
                assert any(each.startswith(wording(line)) for each in printed), f"{line}\n{result.out}{result.err}"
            commands_run += 1
    assert commands_run
