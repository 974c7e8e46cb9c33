import torch
from torch import nn

from analyzer import capture
from analyzer.passes.diff import diff_graphs
from tests import zoo


def diff(before, after):
    return diff_graphs(*(capture(zoo.Lambda(each, fc=nn.Linear(4, 4)), torch.ones(2, 4)) for each in (before, after)))


def test_two_captures_of_one_model_are_the_same():
    model, example = zoo.residual()
    found = diff_graphs(capture(model, example), capture(model, example))
    assert not found and str(found) == "no change in 11 nodes"


def test_added_and_removed_nodes_leave_their_neighbours_unchanged():
    found = diff(lambda m, x: m.fc(x.relu()).exp(), lambda m, x: m.fc(x).tanh().exp())
    assert found.counts == {"tanh": 1, "relu": -1}
    assert str(found) == "1 removed, 1 added, 0 changed, 2 unchanged\n- 1 relu in the model\n+ 1 tanh in the model"
    assert "tanh" in found._repr_html_()


def test_another_setting_is_a_change():
    found = diff(lambda m, x: x * 2 * 3, lambda m, x: x * 5 * 3)
    assert [(old.args["other"], new.args["other"]) for old, new in found.changed] == [(2, 5)]


def test_rewiring_is_a_change():
    found = diff(lambda m, x: (a := x.sin(), b := x.cos(), a - b), lambda m, x: (a := x.sin(), b := x.cos(), b - a))
    assert [old.op for old, _ in found.changed] == ["sub"]
