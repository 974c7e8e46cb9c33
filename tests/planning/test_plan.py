import os
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import quant
from quant.plans.name_patterns import fold
from tests import zoo

SAMPLE = Path(__file__).parents[1] / "samples" / "plan-1.yaml"


def within(stored, loaded):
    if isinstance(stored, dict):
        return all(key in loaded and within(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(within, stored, loaded))
    return stored == loaded


@pytest.mark.parametrize("path", sorted(SAMPLE.parent.glob("plan-1*.yaml")), ids=lambda path: path.stem)
def test_a_plan_of_format_1_opens_whole(path):
    assert within(yaml.safe_load(path.read_text()), yaml.safe_load(quant.load_plan(path).to_yaml()))


def test_a_stored_recipe_opens_whole():
    path = SAMPLE.with_name("recipe-1.yaml")
    assert within(yaml.safe_load(path.read_text()), quant.load_recipe(path).model_dump())


def test_saving_and_loading_loses_nothing(tmp_path):
    plan = quant.make_plan(*zoo.gpt2(), "int8-attention", "eager")
    plan.save(tmp_path / "plan.yaml")
    assert quant.load_plan(tmp_path / "plan.yaml") == plan
    assert str(Path(torch.__file__).parents[1]) not in plan.to_yaml()


def test_odd_names_survive(tmp_path):
    names = ["0", "no", "null", "a: b", "#x", "层", "<<", "1e3"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(2, 2))
    quant.make_plan(model, torch.ones(2)).save(tmp_path / "plan.yaml")
    assert list(quant.load_plan(tmp_path / "plan.yaml").layers) == names


def test_a_long_plan_has_one_line_per_layer():
    text = quant.make_plan(nn.Sequential(*(nn.Linear(2, 2) for _ in range(300))), torch.ones(2)).to_yaml()
    assert len(yaml.safe_load(text)["layers"]) == 300
    assert sum("kind: linear, action:" in line for line in text.splitlines()) == 300


def test_totals_follow_an_edit(tmp_path):
    text = quant.make_plan(*zoo.residual()).to_yaml()
    (tmp_path / "plan.yaml").write_text(text.replace("action: quantize", "action: skip"))
    totals = quant.load_plan(tmp_path / "plan.yaml").totals
    assert (totals.quantized, totals.bytes_after) == (0, totals.bytes_before)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("quantplan/1", "quantplan/2\nnew_key: 1", "newer than this release.*Upgrade"),
        ("format: quantplan/1", "", "is not a plan"),
        ("action: skip", "action: quantize", r"line \d+: layers.stem: .*Add `weight"),
        ("action: skip", "action: keep", "'quantize' or 'skip'"),
        ("single_sided", "singlesided", "Did you mean 'single_sided'"),
        ("  b:", "  a:", "duplicate key 'a'"),
    ],
)
def test_bad_plans(tmp_path, old, new, message):
    (tmp_path / "plan.yaml").write_text(
        quant.make_plan(*zoo.residual(), frontend="eager").to_yaml().replace(old, new, 1)
    )
    with pytest.raises(quant.QuantplanError, match=message):
        quant.load_plan(tmp_path / "plan.yaml")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "plan.yaml").write_text("old")
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(quant.QuantplanError, match="No space left"):
        quant.load_plan(SAMPLE).save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_folding():
    decisions = {f"h.{n}.fc": n != 3 for n in range(6)} | {"head": True}
    assert list(fold(decisions)) == ["h.{0-2,4-5}.fc", "h.3.fc", "head"]


def numbers(part):
    runs = [run.split("-") for run in part.strip("{}").split(",")]
    return [n for run in runs for n in range(int(run[0]), int(run[-1]) + 1)]


@given(st.sets(st.tuples(st.integers(0, 3), st.integers(0, 3))))
def test_a_folded_label_covers_exactly_its_names(cells):
    rows = fold({f"{a}.e.{b}": None for a, b in cells})
    covered = [(a, b) for label in rows for a in numbers(label.split(".")[0]) for b in numbers(label.split(".")[2])]
    assert sorted(covered) == sorted(cells)
