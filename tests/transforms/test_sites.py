import copy
import inspect

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack

from analyzer import capture
from quant.execution.sites import Site, intercept, sites_of
from tests import zoo


def doubled(func, *args, **kwargs):
    return func(*args, **kwargs) * 2


def plus_one(func, *args, **kwargs):
    return func(*args, **kwargs) + 1


def nested():
    child = zoo.Lambda(lambda _, x: x @ x)
    return zoo.Lambda(lambda m, x: (x @ x, m.child(x), m.child.forward(x), torch.matmul(x, x)), child=child)


def test_a_site_counts_only_its_own_modules_ops():
    model, x = nested(), torch.eye(2)
    assert list(sites_of(capture(model, x), "matmul").values()) == [
        Site("", "matmul", 0), Site("child", "matmul", 0), Site("child", "matmul", 0), Site("", "matmul", 1),
    ]  # fmt: skip
    intercept(model, Site("", "matmul", 1), doubled)
    assert [y[0, 0] for y in model(x)] == [1, 1, 1, 2]
    intercept(model, Site("child", "matmul", 0), plus_one)
    intercept(model, Site("", "matmul", 1), plus_one)
    assert [y[0, 0] for y in copy.deepcopy(model)(x)] == [1, 2, 2, 3]
    assert [y[0, 0] for y in torch.export.export(model, (x,), strict=False).module()(x)] == [1, 2, 2, 3]
    assert list(inspect.signature(model.forward).parameters) == ["inputs"]


def test_it_sees_inside_multihead_attention():
    model, x = nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.randn(1, 3, 4)
    expected = model(x, x, x)[0] * 2
    intercept(model, Site("", "linear", 1), doubled)
    with torch.no_grad():
        assert torch.allclose(model(x, x, x)[0], expected, atol=1e-6)


def test_an_interrupt_leaves_no_mode_active():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nested()
    intercept(model, Site("child", "matmul", 0), interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(torch.eye(2))
    assert not _get_current_function_mode_stack()
