"""How far a quantized model's output is from the float model's. Small errors add up under both built-in metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from analyzer import Facts, QuantplanError
from analyzer.errors import brief
from analyzer.ir import ops

Distance = Callable[[Any, Any], Any]

BROKEN = 1e6  # the damage of an output that is not finite

_KEEP_LOGITS = ops.MOVES | ops.names("log_softmax _log_softmax mean dropout add div mul")


@dataclass(frozen=True)
class Metric:
    name: str
    distance: Distance

    def __call__(self, output: Any, reference: Any) -> float:
        try:
            value = float(self.distance(output, reference))
        except QuantplanError:
            raise
        except Exception as error:
            raise QuantplanError(
                f"The metric {self.name} failed with {brief(error)}. "
                "It must take the quantized and the float model's outputs, and return a number."
            ) from error
        return value if isfinite(value) else BROKEN


def choose_metric(wanted: str | Distance, output: Any, facts: Facts) -> Metric:
    if callable(wanted):
        return Metric(getattr(wanted, "__name__", type(wanted).__name__), wanted)
    if wanted not in ("auto", "kl", "error"):
        raise QuantplanError(f"There is no metric {wanted!r}. Give auto, kl, error or a function.")
    if not _floats(output):
        raise QuantplanError("The model returns no floats to compare. Return its logits, or give a metric of your own.")
    named = _named_logits(output)
    if wanted == "auto" and 0 < len(named) < len(facts.with_role("last")) and _beside_logits(output):
        return Metric("KL + squared error", _kl_and_error)  # KL would be blind to the other heads, such as boxes
    if wanted == "auto":
        wanted = "kl" if named or _ends_in_logits(output, facts) else "error"
    return Metric("KL", _kl) if wanted == "kl" else Metric("squared error", _squared_error)


def _floats(output: Any) -> list[Tensor]:
    """Those in plain containers, which leaves out a language model's cache."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if hasattr(output, "__dataclass_fields__") and not isinstance(output, Mapping):
        output = vars(output)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [tensor for part in parts for tensor in _floats(part)]


def _has_classes(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.shape[_class_axis(tensor)] > 1


def _class_axis(logits: Tensor) -> int:
    return 1 if logits.dim() > 3 else -1  # a map of classes, as in segmentation


def _named_logits(output: Any) -> list[Tensor]:
    named = output.items() if isinstance(output, Mapping) else ()
    found = [value for key, value in named if str(key).endswith("logits") and isinstance(value, Tensor)]
    return [logits for logits in found if _has_classes(logits)]


def _beside_logits(output: Any) -> list[Tensor]:
    named = set(map(id, _named_logits(output)))
    return [tensor for tensor in _floats(output) if id(tensor) not in named]


def _ends_in_logits(output: Any, facts: Facts) -> bool:
    """A lone row of scores, straight from a layer."""
    if not isinstance(output, Tensor) or output.dim() > 3 or not _has_classes(output):
        return False
    node = facts.graph.outputs[0].producer
    while node and not facts.flow.is_layer(node) and node.op in _KEEP_LOGITS:
        value = facts.flow.sole_activation(node)
        node = value.producer if value else None
    return node is not None and any(
        call.kind == "linear" or output.dim() == 2 for call in facts.flow.calls.get(node, ())
    )


def _kl(output: Any, reference: Any) -> float:
    """In nats per prediction."""
    pairs = list(zip(*(_named_logits(each) or _floats(each)[:1] for each in (output, reference)), strict=True))
    total = 0.0
    for logits, wanted in pairs:
        axis = _class_axis(wanted)
        log_p = wanted.float().log_softmax(axis)
        p, gap = log_p.exp(), logits.float().log_softmax(axis).sub_(log_p).clamp_(max=60)
        # Σ p (e^gap - 1 - gap) is the KL too, but no terms cancel, so float32 resolves a very small one.
        total += float(torch.where(p > 0, gap.expm1().sub_(gap).mul_(p), 0).sum(axis).mean())
    return total / len(pairs)


def _kl_and_error(output: Any, reference: Any) -> float:
    return _kl(output, reference) + _squared_error(_beside_logits(output), _beside_logits(reference))


def _squared_error(output: Any, reference: Any) -> float:
    """Relative to each output's own size. Rows that only one side has, such as a lost detection, count in full."""
    errors = []
    for given, wanted in zip(_floats(output), _floats(reference), strict=True):
        given, wanted = given.float().flatten(), wanted.float().flatten()
        common = min(len(given), len(wanted))
        gap = torch.where(given[:common] == wanted[:common], 0, given[:common] - wanted[:common])
        error = float(torch.cat([gap, given[common:], wanted[common:]]).square().sum())
        errors.append(error / (float(wanted.nan_to_num(0, 0, 0).square().sum()) or 1.0))
    return sum(errors) / len(errors)
