"""A transform must not change the answer on a path that the example did not take, or through an alias."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d

import quant
from quant.transforms import Edit, VerificationError, define
from quant.transforms.smooth import update_smoothing
from tests.transforms.checks import assert_close, replay, run
from tests.transforms.families import randomised
from tests.zoo import Lambda


def branch_on_data(s, x):
    h = s.a(x)
    return s.b(h) if x.mean() > 0 else s.c(h)


def branch_on_size(s, x):
    h, rows = s.a(x), x.shape[0]
    y = s.b(s.norm(h))
    if rows > 3:
        y = y + h
    return y


def norm_on_one_side(s, x):
    h = s.a(x)
    if len(x) < 4:
        h = s.norm(h)
    return s.b(h)


def skipped_loop(s, x):
    h = s.b(s.norm(s.a(x)).tanh())
    for _ in range(len(x) - 3):
        h = s.a(h)
    return h


def one_round(s, x):
    h = s.a(x)
    for _ in range(len(x) - 2):
        h = s.b(h)
    return h


def early_return(s, x):
    h = s.a(x)
    if len(x) < 4:
        return s.b(h)
    return h * 2


def weight_read_directly(s, x):
    return s.a(x) if len(x) < 4 else F.linear(x, s.a.weight, s.a.bias).tanh()


def write_between_siblings(s, x):
    h = x * 2
    first = s.a(h)
    if len(x) > 3:
        h.relu_()
    return first * s.b(h)


def helper_method(s, x):
    h = s.a(x)
    return s.b(h) if is_short(x) else s.c(h)


def is_short(x):
    return len(x) < 4


def optional_argument(s, x, extra=None):
    h = s.a(x)
    y = s.b(h)
    if extra is not None:
        y = y + s.c(h)
    return y


def later_call(s, x):
    h = s.a(x)
    y = s.b(h) + h if s.started else s.b(h)
    s.started = True
    return y


def write_to_the_norms_input(s, x):
    h = x * 2
    z = s.norm(h)
    h.relu_()
    return s.b(z) + h


def unread_write_to_the_norms_result(s, x):
    h = x * 2
    y = s.b(z := s.norm(h))
    z.relu_()
    return y + h


def model_of(forward):
    layers = {name: nn.Linear(6, 6) for name in "abc"}
    return randomised(Lambda(forward, norm=nn.BatchNorm1d(6), started=False, **layers)).eval()


@pytest.mark.parametrize("transform", ["fold_batchnorm", "smooth", "merge_linears", "fuse_bias"])
@pytest.mark.parametrize(
    "forward",
    [
        *(branch_on_data, branch_on_size, norm_on_one_side, skipped_loop, one_round, early_return, helper_method),
        *(weight_read_directly, write_between_siblings, optional_argument, later_call),
        *(write_to_the_norms_input, unread_write_to_the_norms_result),
    ],
)
def test_the_answer_is_the_same_on_other_paths(forward, transform):
    model, example, other = model_of(forward), torch.rand(3, 6), (torch.randn(5, 6) - 1,)
    other += (1,) if forward is optional_argument else ()
    changed = quant.transform(model, example, transform, verify=False).model
    for _ in range(2):
        assert_close(run(changed, other), run(model, other))


def test_what_a_branch_cannot_touch_is_still_done():
    def forward(s, x):
        h = s.norm(s.a(x)).tanh()
        return s.b(h) if x.mean() > 0 else s.c(h)

    assert quant.transform(model_of(forward), torch.rand(3, 6), "fold_batchnorm").steps[0].edits == [["a", "norm"]]
    result = quant.transform(model_of(write_to_the_norms_input), torch.rand(3, 6), "fold_batchnorm")
    assert result.steps[0].edits == [["b", "norm"]]


def test_the_reason_is_given():
    result = quant.transform(model_of(branch_on_data), torch.rand(3, 6), "smooth")
    assert "the example did not run" in result.declined["smooth"]["b"]


def write_through_a_flat_view(s, x):
    y = s.conv(x)
    y.view(-1)[:4].clamp_(max=5)
    return y


def write_before_a_frozen_norm(s, x):
    z = s.norm(y := s.conv(x))
    y.clamp_(max=5)
    return z


@pytest.mark.parametrize(
    ("forward", "transform"), [(write_through_a_flat_view, "to_nhwc"), (write_before_a_frozen_norm, "fold_batchnorm")]
)
def test_a_write_that_does_nothing_on_the_example(forward, transform):
    model = Lambda(forward, conv=nn.Conv2d(2, 4, 1), norm=FrozenBatchNorm2d(4)).eval()
    changed, other = quant.transform(model, torch.rand(1, 2, 3, 3), transform).model, torch.randn(2, 2, 3, 3) * 100
    assert_close(run(changed, other), run(model, other))


def test_every_batch_is_verified():
    @define(preserves=True)
    def drop_relu(subject):
        yield Edit(["0"], lambda: subject.model.__setitem__(0, nn.Identity()))

    model, positive = nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), torch.rand(2, 4)
    quant.transform(model, positive, drop_relu)
    with pytest.raises(VerificationError, match="drop_relu"):
        quant.transform(model, positive, drop_relu, batches=[positive] * 9 + [torch.randn(2**15, 4)])


def test_smoothing_is_verified_on_the_calibration_data_and_undone():
    def forward(s, x, features=False):
        h = s.a(x)
        return h if features else s.b(h)

    model, x = model_of(forward), torch.randn(3, 6)
    replay(model, quant.make_plan(model, x, {"transforms": ["smooth"]}).transforms, x)
    before = copy.deepcopy(model)
    with pytest.raises(VerificationError, match="smooth"):
        update_smoothing(model, [x, (x, True)])
    assert_close(list(model.parameters()), list(before.parameters()))


def test_a_cache_of_weights_is_no_obstacle():
    def forward(s, x):
        if not s.cache:
            s.cache.append(s.c.bias.exp())
        return s.norm(s.a(x)) + s.cache[0]

    model = model_of(forward)
    model.cache = []
    assert quant.transform(model, torch.rand(3, 6), "fold_batchnorm").steps[0].edits == [["a", "norm"]]
