"""Every range rule, against the real op."""

import math

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from analyzer import analyze, capture
from analyzer.ir import ops
from analyzer.passes.ranges.rules import RULES, UNBOUNDED
from tests.zoo import Lambda

aten = torch.ops.aten
INDEX = torch.tensor([0, 0, 3, 1])
MASK = torch.arange(64).reshape(1, 4, 4, 4) % 3 == 0
BOXES = torch.tensor([[0.0, -3, -3, 6, 2]])


def indices(x):
    return INDEX.expand_as(x)


def recurrent(module):
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, std=3)
    return module


LSTM, GRU, TANH, RELU = map(recurrent, (nn.LSTM(4, 4), nn.GRU(4, 4), nn.RNN(4, 4), nn.RNN(4, 4, nonlinearity="relu")))
CELLS = [recurrent(c) for c in (nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.RNNCell(4, 4), nn.RNNCell(4, 4, True, "relu"))]
PROJECTED = recurrent(nn.LSTM(4, 4, proj_size=2))


def overwrite(x, y, k):
    view = (z := x.clone()).transpose(1, 2)
    z[:, 0] = y[:, 0] * k
    return view


def in_nhwc(name, *settings):
    def use(x, y, k):
        import quant.transforms.nhwc_ops  # noqa: F401

        return getattr(torch.ops.quantplan, name)(x, *settings)

    return use


def of_x(names, space=torch):
    return {name: lambda x, y, k, name=name: getattr(space, name)(x) for name in names.split()}


def by_rank(pattern, *args, ranks=(1, 2, 3)):
    def use(rank):
        op = getattr(aten, pattern.format(rank))
        sized = [[arg] * rank if isinstance(arg, int) else arg for arg in args]
        return lambda x, y, k: op({1: x[0], 2: x, 3: x[None]}[rank], *sized)

    return {pattern.format(rank): use(rank) for rank in ranks}


# Each takes tensors x and y of shape 1x4x4x4, and a number k.
USES = {
    **of_x("relu sigmoid tanh erf atan exp expm1 log log2 log1p sin cos sign floor ceil trunc round abs neg"),
    **of_x("reciprocal square sqrt rsqrt clone detach ravel tril triu median var std norm selu"),
    **of_x("zeros_like ones_like rand_like atleast_1d atleast_2d atleast_3d squeeze flatten"),
    **of_x("relu6 silu gelu mish hardswish hardsigmoid logsigmoid glu normalize", F),
    **of_x("alias numpy_T mT resolve_conj resolve_neg linalg_vector_norm", aten),
    **by_rank("max_pool{}d", 2),
    **by_rank("max_pool{}d_with_indices", 2),
    **by_rank("avg_pool{}d", 2, 1, 1),
    **by_rank("adaptive_max_pool{}d", 3),
    **by_rank("adaptive_avg_pool{}d", 3),
    **by_rank("upsample_nearest{}d", 7, None),
    **by_rank("_upsample_nearest_exact{}d", 7, None),
    "max_pool2d_nhwc": in_nhwc("max_pool2d_nhwc", [2, 2], [1, 1], [1, 1], [1, 1], False),
    "adaptive_avg_pool2d_nhwc": in_nhwc("adaptive_avg_pool2d_nhwc", [2, 2]),
    "avg_pool2d_nhwc": in_nhwc("avg_pool2d_nhwc", [2, 2], [1, 1], [1, 1], False, True, None),
    "upsample_nearest2d_nhwc": in_nhwc("upsample_nearest2d_nhwc", [7, 7], None),
    "linear resizes": lambda x, y, k: [
        F.interpolate(x[0], 7, mode="linear"),
        F.interpolate(x, 7, mode="bilinear"),
        F.interpolate(x, 3, mode="bilinear", antialias=True),
        F.interpolate(x[None], 7, mode="trilinear"),
    ],
    "divisor": lambda x, y, k: [F.avg_pool2d(x, 2, divisor_override=d) for d in (1, -2)],
    "gelu tanh": lambda x, y, k: F.gelu(x, approximate="tanh"),
    "hardtanh": lambda x, y, k: F.hardtanh(x, k, k + 1),
    "clamp": lambda x, y, k: [x.clamp(k, 1), x.clamp(min=y), x.clamp(max=y), x.clamp_min(k), x.clamp_max(k)],
    "threshold": lambda x, y, k: [F.threshold(x, k, 0.5), F.threshold(x, 0.5, k)],
    "leaky_relu": lambda x, y, k: F.leaky_relu(x, k),
    "elu": lambda x, y, k: [F.elu(x, k), F.celu(x, k or 1), aten.elu(x, 1, k, -k)],
    "softplus": lambda x, y, k: [F.softplus(x, k or 1), F.softplus(x, 1, k)],
    "round": lambda x, y, k: x.round(decimals=-1),
    "pow": lambda x, y, k: [x**k, x**2, x**3, x**-1, x**-2, x**0.5, x**y, k**x, x**0],
    "add": lambda x, y, k: [x + y, x + k, torch.add(x, y, alpha=k), x.clone().add_(y)],
    "sub": lambda x, y, k: [x - y, k - x, torch.sub(x, y, alpha=k), torch.rsub(x, y, alpha=k)],
    "mul": lambda x, y, k: [x * y, x * k, x * x, x * -x, x * x.transpose(1, 2)],
    "div": lambda x, y, k: [x / y, x / k, k / x, x // y, x % y, x.div(y, rounding_mode="trunc")],
    "spelt activations": lambda x, y, k: [
        x * torch.sigmoid(k * x),
        0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
        x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        x * F.relu6(x + 3) / 6,
        (x + k) * torch.sigmoid(x),
    ],
    "extremes": lambda x, y, k: [
        x.maximum(y),
        x.minimum(y),
        x.max(y),
        x.min(y),
        x.max(1),
        x.min(),
        x.amax(1),
        x.amin(1),
    ],
    "ranking": lambda x, y, k: [x.topk(2), x.sort()],
    "reductions": lambda x, y, k: [
        x.mean(1),
        x.sum(),
        x[:, :0].sum(),
        x.cumsum(1),
        torch.cdist(x, y),
        aten.norm(x),
        torch.linalg.norm(x),
    ],
    "prelu": lambda x, y, k: F.prelu(x, torch.tensor([k], dtype=x.dtype)),
    "many factors": lambda x, y, k: [torch.einsum("abij,abjk->ik", x, y), x.prod(1), x.cumprod(1)],
    "sparse": lambda x, y, k: [
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2),
        F.hardshrink(x),
    ],
    "softmax": lambda x, y, k: [x.softmax(1), x.log_softmax(1)],
    "joins": lambda x, y, k: [torch.cat([x, y]), torch.stack([x, y]), torch.hstack([x, y]), torch.vstack([x, y])],
    "casts": lambda x, y, k: [x.to(t) for t in (torch.bool, torch.int8, torch.uint8, torch.int64, torch.float32)],
    "integers": lambda x, y, k: [(x > 0) + (y > 0), (x > 0).to(torch.uint8) - 1, (x > 0).to(torch.int8) * 100 * 2],
    "reshapes": lambda x, y, k: [
        x.view(-1),
        x.unflatten(1, (2, 2)),
        x[None],
        x.permute(3, 2, 1, 0).contiguous(),
        x[0, 0].t(),
        x.movedim(1, 2),
    ],
    "splits": lambda x, y, k: [
        x.split(1, 1),
        x.split([1, 3], 1),
        x.chunk(2, 1),
        x.unbind(1),
        x.tensor_split(2, 1),
        x.unsafe_split(1, 1),
        x.unsafe_chunk(2, 1),
    ],
    "indexing": lambda x, y, k: [
        x[:, INDEX],
        x.index_select(1, INDEX),
        x.gather(3, indices(x)),
        x.take(INDEX),
        x.take_along_dim(indices(x), 3),
        x.masked_select(MASK),
    ],
    "rearranging": lambda x, y, k: [
        *(x[:, 1:], x.narrow(1, 1, 2), x.broadcast_to(2, 4, 4, 4), x.repeat(2, 1, 1, 1), x.repeat_interleave(2)),
        *(x.tile(2), x.flip(1), x.roll(1), x.rot90(), x.unfold(1, 2, 1), x.diagonal(), F.pixel_shuffle(x, 2)),
        *(F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2), x.expand(2, -1, -1, -1)),
    ],
    "pad": lambda x, y, k: [
        *(F.pad(x, (1, 1)), F.pad(x, (1, 1), value=k), F.pad(x, (1, 1, 1, 1), "circular")),
        *(aten.constant_pad_nd(x, [1, 1], k), aten.reflection_pad1d(x[0], [1, 1]), aten.reflection_pad2d(x, [1] * 4)),
        *(aten.replication_pad1d(x[0], [1, 1]), aten.replication_pad2d(x, [1] * 4)),
    ],
    "patches": lambda x, y, k: F.fold(F.unfold(x, 2, padding=1), 4, 2, padding=1),
    "grid_sample": lambda x, y, k: [
        F.grid_sample(x, y[..., :2], mode, align_corners=False) for mode in ("bilinear", "bicubic")
    ],
    "regions": lambda x, y, k: [
        getattr(torchvision.ops, name)(x, BOXES.double(), 2)
        for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    ],
    "dropout": lambda x, y, k: [F.dropout(x, 0.9), F.dropout2d(x, 0.5)],
    "choices": lambda x, y, k: [
        x.where(MASK, y),
        torch.where(MASK, k, x),
        x.masked_fill(MASK, k),
        x.masked_scatter(MASK, y),
    ],
    "puts": lambda x, y, k: [
        *(x.index_fill(1, INDEX, k), x.index_copy(1, INDEX, y), x.index_add(1, INDEX, y, alpha=k)),
        *(x[0].index_put((INDEX,), y[0], accumulate) for accumulate in (False, True)),
        *(x.scatter(3, indices(x), y), x.scatter(3, indices(x), k), x.scatter_add(3, indices(x), y)),
        *(x.scatter(3, indices(x), k, reduce="multiply"), x.clone().copy_(y), x.clone().fill_(k), x.clone().zero_()),
    ],
    "overwritten": overwrite,
    "factories": lambda x, y, k: [
        *(torch.zeros(2), x.new_zeros(2), torch.ones(2), x.new_ones(2), torch.full((2,), k), torch.full_like(x, k)),
        *(x.new_full((2,), k), torch.scalar_tensor(k), torch.rand(9), torch.eye(2), F.one_hot(x.argmax(1))),
        *(torch.arange(3), torch.arange(k, 9), torch.arange(2, -3, -1), torch.tensor([k, -1.0])),
    ],
    "products": lambda x, y, k: [
        *(x @ y, x[0, 0].mm(y[0, 0]), x[0].bmm(y[0]), x[0, 0].mv(y[0, 0, 0]), x.inner(y), torch.tensordot(x, y)),
        F.scaled_dot_product_attention(y, y, x, MASK),
    ],
    "recurrent": lambda x, y, k: [
        *(LSTM(x[0], (y[:, 0], y[:, 1])), PROJECTED(x[0]), GRU(x[0], y[:, 0]), TANH(x[0]), RELU(x[0])),
        CELLS[0](x[0, 0], (y[0, 0], y[0, 1])),
        *(cell(x[0, 0], y[0, 0]) for cell in CELLS[1:]),
    ],
}

ends = st.sampled_from([-math.inf, -30.0, -2.5, -1.0, -0.25, 0.0, 0.25, 1.0, 2.5, 30.0, math.inf])
intervals = st.tuples(ends, ends).map(sorted).filter(lambda pair: pair[0] < math.inf and pair[1] > -math.inf)
numbers = st.sampled_from([-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 1.702, 2.0])


def probe(use, x_range=(0, 1), y_range=(0, 1), k=1.0):
    """A model whose operands are proved to lie in these ranges."""
    return Lambda(lambda _, x, y: use(x.clamp(*x_range), y.clamp(*y_range), k))


def samples(seed):
    generator = torch.Generator().manual_seed(seed)
    scales = torch.tensor([0.1, 1.0, 3.0, 40.0]).reshape(4, 1, 1)
    return tuple(torch.randn(2, 1, 4, 4, 4, generator=generator, dtype=torch.float64) * scales)


def leaves(result):
    return [result] if torch.is_tensor(result) else [leaf for part in result for leaf in leaves(part)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", USES)
@settings(max_examples=25)
@given(x_range=intervals, y_range=intervals, k=numbers, seed=st.integers(0, 99))
def test_real_results_lie_in_the_proved_range(name, x_range, y_range, k, seed):
    model = probe(USES[name], x_range, y_range, k)
    facts = analyze(capture(model, samples(100), "eager"))
    with torch.no_grad():
        results = leaves(model(*samples(seed)))
    for value, result in zip(facts.graph.outputs, results, strict=True):
        proved, seen = facts.ranges[value], result.double()[result.isfinite()]
        if seen.numel():
            slack = 1e-6 * seen.abs().max().item() + 1e-12
            assert proved.low - slack <= seen.min(), value.producer
            assert seen.max() <= proved.high + slack, value.producer
            assert not proved.single_sided or seen.min() >= 0, value.producer


@pytest.mark.filterwarnings("ignore")
def test_every_rule_that_claims_something_is_held_above():
    tested = {node.op for use in USES.values() for node in capture(probe(use), samples(0), "eager")}
    # These only appear in TorchScript, or are dropped from a graph because they change nothing.
    elsewhere = {ops.EITHER, *ops.COPIES, *ops.NUMBERS}
    assert RULES.keys() - UNBOUNDED - elsewhere - tested == set()
