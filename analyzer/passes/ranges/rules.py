"""One range rule per op. An op without a rule can give anything."""

import math
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.ops import names
from .interval import ANY, NON_NEGATIVE, ONE, SIGNED_UNIT, UNIT, ZERO, Interval


class Operands(NamedTuple):
    """What a rule sees: settings as they are, and operands as intervals."""

    args: Mapping[str, Any]
    measure: Callable[[Any], Interval]

    @property
    def x(self) -> Interval:
        return self.measure(next(iter(self.args.values())))

    def of(self, name: str, default: Interval = ANY) -> Interval:
        arg = self.args.get(name)
        return default if arg is None else self.measure(arg)

    def scaled(self, name: str) -> Interval:
        """An operand times `alpha`."""
        return self.of(name) if self.args.get("alpha", 1) == 1 else self.of(name) * self.of("alpha")


Rule = Callable[[Operands], Interval]

_POSITIVE = Interval(1.0, inf)  # a count of terms, which changes with the input's shape
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _always(interval: Interval) -> Rule:
    return lambda _: interval


def _rising(function: Callable[[float], float]) -> Rule:
    return lambda o: o.x.map(function)


def _gated(minimum: float) -> Rule:
    """x times a gate in [0, 1] that closes for negative x, where the product dips to `minimum`."""
    return lambda o: Interval(0.0 if o.x.low >= 0 else max(minimum, o.x.low), max(o.x.high, 0.0))


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else inf


def _sigmoid(x: float) -> float:
    return 1 / (1 + _exp(-x))


def _log(x: float) -> float:
    return math.log(x) if x > 0 else -inf


def _power(base: Interval, exponent: Interval) -> Interval:
    p = exponent.low
    if p != exponent.high or not 0 < abs(p) < inf:
        return NON_NEGATIVE if base.single_sided else ANY
    if p < 0:
        return _power(base, -exponent).reciprocal()
    if p % 2 == 0:
        base = abs(base)
    elif p % 2 != 1:
        base = base.maximum(ZERO)  # a negative base gives NaN
    return base.map(lambda x: math.copysign(abs(x) ** p if p * _log(abs(x)) < 700 else inf, x))


def _pow(o: Operands) -> Interval:
    return _power(o.x, o.of("exponent"))


def _clamp(o: Operands, low: str = "min", high: str = "max") -> Interval:
    return o.x.maximum(o.of(low, Interval(-inf, -inf))).minimum(o.of(high, Interval(inf, inf)))


def _div(o: Operands) -> Interval:
    quotient = o.x * o.of("other").reciprocal()
    return quotient.whole() if o.args.get("rounding_mode") else quotient


def _piecewise(x: Interval, negative: Callable[[Interval], Interval], gain: Interval = ONE) -> Interval:
    """`gain * x` above zero, and `negative(x)` below."""
    above = x.maximum(ZERO) * gain
    return above if x.single_sided else above | negative(x.minimum(ZERO))


def _exponential_unit(x: Interval, alpha: Interval, scale: Interval, rate: Interval) -> Interval:
    return _piecewise(x, lambda below: ((below * rate).map(_exp) - ONE) * alpha * scale, scale)


def _softplus(o: Operands) -> Interval:
    return NON_NEGATIVE if o.of("beta").low > 0 and o.of("threshold").single_sided else ANY


def _avg_pool(o: Operands) -> Interval:
    padded = o.x | ZERO
    if o.args.get("divisor_override") is None:
        return padded
    return padded * (NON_NEGATIVE if o.of("divisor_override").low > 0 else ANY)


def _sum(o: Operands) -> Interval:
    return (o.x | ZERO) * _POSITIVE


def _extreme(combine: Callable[[Interval, Interval], Interval]) -> Rule:
    return lambda o: combine(o.x, o.of("other")) if "other" in o.args else o.x


def _pad(o: Operands) -> Interval:
    return o.x | o.of("value", ZERO) if o.args.get("mode", "constant") == "constant" else o.x


def _put(source: str, accumulates: bool = False) -> Rule:
    """Some elements of `self` are replaced by, or increased by any number of, those of `source`."""

    def rule(o: Operands) -> Interval:
        new = o.scaled(source if source in o.args else "value")
        if o.args.get("reduce"):
            return ANY
        return o.x + (new | ZERO) * _POSITIVE if accumulates or o.args.get("accumulate") else o.x | new

    return rule


def _product(left: str, right: str) -> Rule:
    return lambda o: ((o.of(left) * o.of(right)) | ZERO) * _POSITIVE


def _arange(o: Operands) -> Interval:
    """Its end is usually a length, so it gives no bound."""
    return NON_NEGATIVE if o.of("start", ZERO).single_sided and o.of("step", ONE).low > 0 else ANY


def _lstm(o: Operands) -> Interval:
    hidden = o.args["hx"]
    projected = not isinstance(hidden, list) or None in (hidden[0].shape, hidden[1].shape)
    return ANY if projected or hidden[0].shape != hidden[1].shape else SIGNED_UNIT


def _overwritten(o: Operands) -> Interval:
    """Bits that were written as another dtype may mean anything in this one."""
    dtypes = {getattr(value, "dtype", None) for value in (o.args["self"], *o.args["written"])}
    return o.x | o.of("written") if len(dtypes - {None}) < 2 else ANY


def _family(members: frozenset[str] | str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names(members) if isinstance(members, str) else members, rule)


# Each output element depends only on the operands' elements at the same place.
POINTWISE: dict[str, Rule] = {
    "relu": lambda o: o.x.maximum(ZERO),
    "relu6": lambda o: o.x.maximum(ZERO).minimum(Interval(6.0, 6.0)),
    "hardtanh": lambda o: _clamp(o, "min_val", "max_val"),
    **_family("clamp clamp_min clamp_max", _clamp),
    "threshold": lambda o: o.x.maximum(Interval.point(o.of("threshold").low)) | o.of("value"),
    "leaky_relu": lambda o: _piecewise(o.x, lambda below: below * o.of("negative_slope")),
    "elu": lambda o: _exponential_unit(o.x, o.of("alpha"), o.of("scale"), o.of("input_scale")),
    "celu": lambda o: _exponential_unit(o.x, o.of("alpha"), ONE, o.of("alpha").reciprocal()),
    "selu": lambda o: _exponential_unit(o.x, Interval.point(_SELU_ALPHA), Interval.point(_SELU_SCALE), ONE),
    "silu": _gated(-0.2785),
    "gelu": _gated(-0.1701),
    "mish": _gated(-0.3089),
    "hardswish": _gated(-0.375),
    "sigmoid": _rising(_sigmoid),
    "hardsigmoid": _rising(lambda x: min(max(x / 6 + 0.5, 0.0), 1.0)),
    "tanh": _rising(math.tanh),
    "erf": _rising(math.erf),
    "atan": _rising(math.atan),
    "exp": _rising(_exp),
    "expm1": _rising(lambda x: _exp(x) - 1),
    "log": _rising(_log),
    "log2": _rising(lambda x: _log(x) / math.log(2)),
    "log1p": _rising(lambda x: _log(1 + x)),
    "softplus": _softplus,
    "log_sigmoid": _always(-NON_NEGATIVE),
    **_family("sin cos", _always(SIGNED_UNIT)),
    "sign": _rising(lambda x: float((x > 0) - (x < 0))),
    **_family("floor ceil trunc", lambda o: o.x.whole()),
    "round": lambda o: ANY if o.args.get("decimals") else o.x.whole(),
    "abs": lambda o: abs(o.x),
    "neg": lambda o: -o.x,
    "reciprocal": lambda o: o.x.reciprocal(),
    "square": lambda o: _power(o.x, Interval.point(2.0)),
    "sqrt": lambda o: _power(o.x, Interval.point(0.5)),
    "rsqrt": lambda o: _power(o.x, Interval.point(-0.5)),
    "pow": _pow,
    "add": lambda o: o.x + o.scaled("other"),
    "sub": lambda o: o.x - o.scaled("other"),
    "rsub": lambda o: o.of("other") - o.scaled("self"),
    "mul": lambda o: o.x * o.of("other"),
    "div": _div,
    "floor_divide": lambda o: _div(o).whole(),
    "remainder": lambda o: o.of("other") | ZERO,
    "maximum": _extreme(Interval.maximum),
    "minimum": _extreme(Interval.minimum),
}

# Known ops whose output has no bound, whatever they read. They cause no "no rule" warning.
UNBOUNDED = names(
    "batch_norm layer_norm group_norm instance_norm rms_norm linear addmm baddbmm addmv "
    "quantplan::instance_norm_nhwc empty empty_like new_empty randn "
    "randn_like upsample_bicubic2d _upsample_bicubic2d_aa nan_to_num _weight_norm logsumexp size "
    "_shape_as_tensor as_strided linalg_solve_triangular view_as_complex view_as_real torchvision::nms"
) | {ops.UNKNOWN, ops.ESCAPE, ops.FROM_PYTHON, *ops.GROUPED_PRODUCTS, *ops.WEIGHTED}

# A rule bounds an op's first output, or all outputs of a split.
RULES: dict[str, Rule] = {
    **POINTWISE,
    **_family(UNBOUNDED, _always(ANY)),
    **_family(ops.MOVES | (ops.RESIZES - UNBOUNDED), lambda o: o.x),
    **_family("cat stack hstack vstack mean amax amin median topk sort", lambda o: o.x),
    **_family(ops.NUMBERS, lambda o: o.x),
    **_family("max_pool1d max_pool2d max_pool3d quantplan::max_pool2d_nhwc", lambda o: o.x),
    **_family("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", lambda o: o.x),
    **_family("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", lambda o: o.x),
    **_family("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", lambda o: o.x),
    "quantplan::adaptive_avg_pool2d_nhwc": lambda o: o.x,
    **_family("avg_pool1d avg_pool2d avg_pool3d quantplan::avg_pool2d_nhwc", _avg_pool),
    **_family("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", lambda o: o.x),
    **_family("pad constant_pad_nd", _pad),
    **_family(ops.REGION_POOLS | names("tril triu im2col"), lambda o: o.x | ZERO),
    "grid_sampler": lambda o: o.x | ZERO if o.args["interpolation_mode"] in (0, 1) else ANY,
    **_family("sum cumsum col2im", _sum),
    **_family("dropout feature_dropout", _sum),  # only dropout that stays on is left in the graph
    **_family("norm linalg_norm linalg_vector_norm var std cdist", _always(NON_NEGATIVE)),
    "max": _extreme(Interval.maximum),
    "min": _extreme(Interval.minimum),
    "softmax": _always(UNIT),
    "log_softmax": _always(-NON_NEGATIVE),
    "prelu": lambda o: o.x if o.x.single_sided else ANY,
    **_family("einsum prod cumprod", lambda o: NON_NEGATIVE if o.of("tensors", o.x).single_sided else ANY),
    **_family("max_unpool2d max_unpool3d hardshrink", lambda o: o.x | ZERO),
    "glu": lambda o: o.x * UNIT,
    "where": lambda o: o.of("self") | o.of("other"),
    "masked_fill": _put("value"),
    "index_fill": _put("value"),
    "masked_scatter": _put("source"),
    "index_copy": _put("source"),
    "index_put": _put("values"),
    "scatter": _put("src"),
    "scatter_add": _put("src", accumulates=True),
    "index_add": _put("source", accumulates=True),
    "copy": lambda o: o.of("src"),
    "fill": lambda o: o.of("value"),
    **_family("zeros zeros_like new_zeros zero", _always(ZERO)),
    **_family("ones ones_like new_ones", _always(ONE)),
    **_family("full full_like new_full", lambda o: o.of("fill_value")),
    "scalar_tensor": lambda o: o.x,
    **_family("rand rand_like eye one_hot", _always(UNIT)),
    "arange": _arange,
    **{op: _product(*ops.PRODUCTS[op]) for op in ("matmul", "mm", "bmm", "mv", "inner", "tensordot")},
    ops.ATTENTION: lambda o: ANY if o.args.get("dropout_p") else o.of("value") | ZERO,
    "lstm": _lstm,
    **_family("lstm_cell rnn_tanh rnn_tanh_cell", _always(SIGNED_UNIT)),
    **_family("rnn_relu rnn_relu_cell", _always(NON_NEGATIVE)),
    **_family("gru gru_cell", lambda o: SIGNED_UNIT | o.of("hx")),
    ops.OVERWRITTEN: _overwritten,
    ops.EITHER: lambda o: o.x,
}
