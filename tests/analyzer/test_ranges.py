"""What reaches a layer, through everything that could hide a negative value."""

import copy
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


def numpy_after_relu_(_, x):
    array = (y := x.clone()).numpy()
    y.relu_()
    array -= 1
    return y


def alias_by_data(_, x):
    y, z = x.relu(), x.abs()
    y.data = z
    z.sub_(1)
    return y


def rectify_what_may_be_a_copy(_, x):
    x.contiguous().relu_()
    return x


def rectify_the_first_rows(_, x):
    x[:4] = x[:4].relu()
    return x


def shift_long_inputs(_, x):
    y, extra = x.relu(), len(x) - 4
    for _ in range(extra):
        y = y - 1
    return y


def leave_early(_, x):
    if x.shape[0] > 4:
        return x
    return x.relu()


def call_again_if_long(s, x):
    if x.size(0) > 4:
        s.mid(x)
    return x.relu()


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
        alias_by_data,
        numpy_after_relu_,
        after(lambda y, x: copy.copy(y).sub_(1)),
        after(lambda y, x: y.as_subclass(torch.Tensor).sub_(1)),
        after(lambda y, x: nn.Parameter(y, False).sub_(1)),
        after(lambda y, x: y.apply_(lambda number: number - 1)),
        rectify_what_may_be_a_copy,
        rectify_the_first_rows,
        lambda _, x: x[:4] * x[-4:],
        lambda _, x: torch.cat([x.relu().flatten(), x[4:, 0]]).view(-1, 4),
        shift_long_inputs,
        leave_early,
        call_again_if_long,
        lambda _, x: x.relu() if x.sum() < 1e3 else x,
        lambda _, x: (-1 / x.clamp(max=0)).clamp(-5, 5),
        lambda _, x: 1 - torch.repeat_interleave(torch.ones(4).long()).float() + 0 * x.tanh(),
        lambda _, x: 3 - (x.tanh() * 3).int().to(torch.uint16).float(),
        lambda _, x: 0.3 - (x.sigmoid() * 0.3).bfloat16().float(),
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
        (after(lambda y, x: torch._foreach_add_([y], 1.0)), 1, inf),
        (lambda _, x: x.contiguous().relu_(), 0, inf),
        (lambda _, x: x.relu() if x.dim() == 2 else x, 0, inf),
        (lambda s, x: x if s.training and x.size(0) > 4 else x.relu(), 0, inf),
        (lambda _, x: x.sigmoid().half().float(), 0, 1),
        (lambda _, x: x.relu() / x.relu().sum(), 0, inf),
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


def test_bits_written_as_another_dtype_have_no_bound(frontend):
    facts = facts_of(after(lambda y, x: y.view(torch.uint8).fill_(200)), frontend.replace("jit", "auto"))
    assert not facts.input_range("mid").single_sided


def test_a_branch_without_source_proves_nothing(frontend):
    filling = eval("lambda _, x: x.relu() if x.size(0) < 9 else x")
    assert not facts_of(filling, frontend).input_range("mid").single_sided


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


LAST_MEAN = None


def in_a_global(_, x):
    global LAST_MEAN
    y, LAST_MEAN = x.relu() + (0 if LAST_MEAN is None else LAST_MEAN), x.mean()
    return y


def in_a_closure():
    gain = 1

    def filling(_, x):
        nonlocal gain
        y, gain = x.relu() * gain, -1
        return y

    return filling


class Counted:
    calls = 0

    def __call__(self, _, x):
        Counted.calls += 1
        return x.relu() if Counted.calls < 100 else x


def as_a_number(s, x):
    y, s.state = x.relu() * (s.state or 1), x.abs().mean().item()
    return y


def by_a_write_that_changes_nothing(s, x):
    y = x.relu() + s.state
    s.state.copy_(x.min().clamp(max=-1e3) + 1e3)
    return y


@pytest.mark.parametrize(
    ("filling", "state"),
    [
        (in_a_global, None),
        (in_a_closure(), None),
        (Counted(), None),
        (as_a_number, None),
        (by_a_write_that_changes_nothing, torch.tensor(0.0)),
    ],
)
def test_state_counts_wherever_it_is_kept(frontend, filling, state):
    assert not facts_of(filling, frontend, state=state).input_range("mid").single_sided
    assert (LAST_MEAN, Counted.calls) == (None, 0)


def test_state_costs_only_the_proofs_that_it_can_reach(frontend):
    def counting(s, x):
        s.calls += 1
        return s.block(x)

    model = Lambda(counting, calls=0, block=nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))
    assert analyze(capture(model, torch.ones(4), frontend)).input_range("block.1").single_sided
    assert facts_of(lambda s, x: last_frame(s, x).relu(), frontend, state=None).input_range("mid").single_sided


def test_a_cached_constant_is_no_state(frontend):
    def filling(s, x):
        s.cache = torch.ones(4)
        return x.relu() * s.cache

    facts = facts_of(filling, frontend)
    assert facts.input_range("mid").single_sided
    assert not facts.warnings
