"""What reaches a layer, through everything that could hide a negative value."""

import re
from collections import deque
from math import inf

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from analyzer import analyze, capture
from tests.zoo import Lambda

pytestmark = pytest.mark.parametrize("frontend", ["jit", "eager"])


def facts_of(filling, frontend, **parts):
    model = Lambda(lambda s, x: s.mid(filling(s, s.first(x))), first=nn.Linear(4, 4), mid=nn.Linear(4, 4), **parts)
    return analyze(capture(model, torch.rand(4, 4), frontend))


def after(write):
    def filling(_, x):
        y = x.relu()
        write(y, x)
        return y

    return filling


def view_before_write(_, x):
    view = (y := x.relu()).t()
    y -= 1
    return view


def write_to_a_copy(_, x):
    x.t().contiguous().relu_()
    x.double().relu_()
    return x


def rebind_data(_, x):
    y = x.relu()
    y.data = x
    return y


def add_in_numpy(y, x):
    y.detach().numpy()[0] -= 1


@pytest.mark.parametrize(
    "filling",
    [
        after(lambda y, x: y[:, :2].sub_(1)),
        after(lambda y, x: y.data.sub_(1)),
        after(lambda y, x: torch.empty(0).set_(y).sub_(1)),
        after(lambda y, x: y.detach().view(-1).chunk(2)[1].neg_()),
        after(lambda y, x: y.__setitem__((0, 0), -1.0)),
        after(lambda y, x: y.__setitem__(x < 0, -1.0)),
        after(lambda y, x: torch.sub(x, 1, out=y)),
        after(lambda y, x: F.dropout(y, training=False).sub_(1)),
        after(lambda y, x: y.type_as(x).float().contiguous().sub_(1)),
        after(lambda y, x: torch.einsum("ab->ba", y).sub_(1)),
        after(lambda y, x: torch.broadcast_tensors(x, y)[1].sub_(1)),
        after(lambda y, x: torch._foreach_sub_([y], 1.0)),
        after(lambda y, x: y.normal_()),
        after(add_in_numpy),
        view_before_write,
        write_to_a_copy,
        rebind_data,
        lambda _, x: x.relu() * x.abs().mean().item(),  # nothing ties the number to its origin
        lambda _, x: x.relu() * float(x.max()),
        lambda _, x: F.pad(x.relu()[:, :3], (0, 1), value=x.max()),
        lambda s, x: x.relu() * s.gain,
        lambda s, x: x.relu() * s.gain.item(),
        lambda s, x: x.relu() + s.offset,
        lambda _, x: (x.relu().clamp(max=200).to(torch.int8)).float(),
    ],
)
def test_no_proof_where_a_value_could_be_negative(frontend, filling):
    parts = {"gain": nn.Parameter(torch.tensor(1.0)), "offset": nn.Buffer(torch.ones(4))}
    assert not facts_of(filling, frontend, **parts).input_range("mid").single_sided


@pytest.mark.parametrize(
    ("filling", "low", "high"),
    [
        (lambda _, x: x.relu_(), 0, inf),
        (lambda _, x: F.relu6(x) / x.size(1) ** 0.5, 0, 3),
        (lambda _, x: 1 - x.sigmoid(), 0, 1),
        (lambda _, x: x * x, 0, inf),
        (lambda _, x: x.tanh() * torch.tensor(2.0), -2, 2),
        (after(lambda y, x: y[0].add_(1)), 0, inf),
        (after(lambda y, x: y.clone().sub_(1)), 0, inf),
        (lambda _, x: x.softmax(-1) @ x.relu(), 0, inf),
        (lambda _, x: F.silu(x), -0.27846, inf),
        (lambda _, x: x * x.sigmoid(), -0.27846, inf),
        (lambda _, x: F.gelu(x), -0.16997, inf),
        (lambda _, x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3))), -0.17004, inf),
    ],
)
def test_bounds_are_tight(frontend, filling, low, high):
    proved = facts_of(filling, frontend).input_range("mid")
    assert low - 1e-3 * abs(low) * 5 <= proved.low <= low
    assert proved.high == high


def test_reinterpreted_bits_have_no_bound(frontend):
    # The tracer cannot record this op, so `auto` is the way to it from there.
    facts = facts_of(lambda _, x: x.relu().view(torch.int8)[:, :4].float(), frontend.replace("jit", "auto"))
    assert facts.input_range("mid").low == -128


def test_a_layer_called_twice_gets_the_join(frontend):
    facts = facts_of(lambda s, x: s.mid(x.sigmoid() - 3).relu(), frontend)
    assert (facts.input_range("mid").low, facts.input_range("mid").high) == (-3, inf)


@pytest.mark.parametrize(
    ("filling", "parts", "warning"),
    [
        (lambda _, x: x.digamma(), {}, "no range rule.*digamma .test_ranges.py"),
        (lambda _, x: x if x.sum() > 0 else -x, {}, "Control flow depends on data at test_ranges.py"),
        (lambda _, x: torch.from_numpy(x.numpy() * 2), {}, "NumPy at test_ranges.py"),
        (lambda _, x: x, {"spare": nn.Linear(4, 4)}, "never ran.*: spare"),
        (lambda s, x: x * s.table.mean(), {"table": nn.Parameter(torch.ones(64, 64))}, "large matrices.*table"),
        (lambda _, x: torch.cat([x[:, :2].exp(), x[:, 2:].sigmoid()], 1), {}, r"joins ranges \[0, 1\] with \[0, inf\]"),
    ],
)
def test_what_was_not_seen_is_said(frontend, filling, parts, warning):
    assert re.search(warning, facts_of(filling, frontend, **parts).warnings[0])


def test_branches_on_shapes_and_even_joins_cause_no_warning(frontend):
    facts = facts_of(lambda _, x: torch.cat([x.relu(), x]) if x.size(0) > 1 else x, frontend)
    assert facts.warnings == []


def last_frame(s, x):
    if s.state is None:
        s.state = torch.zeros_like(x)
    previous, s.state = s.state, x
    return previous


def last_of_many(s, x):
    previous = s.state[-1] if s.state else x.new_ones(4, 4)
    s.state.append(x)
    return previous


@pytest.mark.parametrize(("filling", "state"), [(last_frame, None), (last_of_many, []), (last_of_many, deque())])
def test_a_first_calls_state_proves_nothing(frontend, filling, state):
    facts = facts_of(filling, frontend, state=state)
    assert not facts.input_range("mid").single_sided
    assert any("between calls" in line for line in facts.warnings)
    assert not state


def test_a_cached_constant_is_no_state(frontend):
    def filling(s, x):
        s.cache = torch.ones(4)
        return x.relu() * s.cache

    facts = facts_of(filling, frontend)
    assert facts.input_range("mid").single_sided
    assert not facts.warnings
