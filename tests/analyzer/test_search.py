import pytest
import torch
from torch import nn

from analyzer import QuantplanError, analyze, capture, reaches, search
from tests import zoo


@pytest.fixture(scope="module")
def graph():
    return capture(*zoo.residual(), "eager")


def is_conv(node):
    return node.op == "convolution"


def scopes(nodes):
    return [node.scope for node in nodes]


def test_forward_and_backward_in_depth_first_order(graph):
    assert scopes(search(graph.inputs[0], target=is_conv)) == ["stem", "a", "b", "side"]
    assert scopes(search(graph.outputs[0], "backward", target=is_conv)) == ["b", "a", "stem", "side"]


def test_first_match_ends_each_branch(graph):
    assert scopes(search(graph.nodes[0], target=is_conv, first_match=True)) == ["a", "side"]


def test_stop_is_examined_but_not_passed(graph):
    assert scopes(search(graph.nodes[0], target=is_conv, stop=lambda node: node.scope == "a")) == ["a", "side"]


def test_ignored_nodes_are_passed_through(graph):
    found = search(graph.nodes[0], target=is_conv, first_match=True, ignore=lambda node: node.scope == "a")
    assert scopes(found) == ["b", "side"]


def test_the_visitor_sees_each_node_once(graph):
    seen = []
    search(graph.inputs[0], visit=seen.append)
    assert sorted(node.index for node in seen) == list(range(len(graph)))


def test_reachability(graph):
    stem, a, b, side = graph.find("aten::convolution")
    assert reaches(stem, b)
    assert not reaches(b, stem)
    assert not reaches(a, side)


def test_a_wrong_direction_is_refused(graph):
    with pytest.raises(QuantplanError, match="'forward' or 'backward'"):
        search(graph.nodes[0], "up")


def test_side_branches_are_nested(graph):
    assert analyze(graph).outline() == ["stem", ["side"], "a", "b", "head"]


def test_depth_is_no_limit():
    facts = analyze(capture(nn.Sequential(*(nn.Linear(2, 2) for _ in range(2000))), torch.ones(1, 2), "eager"))
    assert len(search(facts.graph.inputs[0])) == len(facts.outline()) == 2000
