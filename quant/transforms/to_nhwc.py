"""Runs 2-D convolutions, pools, instance norms and nearest resizes as channels-last ops."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import Facts, Node, Value
from analyzer.ir import ops
from analyzer.ir.search import upstream

from ..execution.sites import Site, intercept, sites_of
from .core import Declined, Edit, Subject
from .layouts import cancel_layout_changes, to_nchw, to_nhwc
from .nhwc_ops import FROM_1HWO, FROM_OHWI, TO_1HWO, TO_OHWI
from .surgery import set_parameter, weight_obstacle

_OPS = torch.ops.quantplan


def propose(subject: Subject) -> Iterator[Edit | Declined]:
    by_module: dict[str, dict[Site, list[Node]]] = defaultdict(lambda: defaultdict(list))
    aliased = _before_a_shared_write(subject.facts)
    for node, site in sites_of(subject.graph, *_CONVERTERS).items():
        by_module[site.module][site].append(node)
    for module, sites in by_module.items():
        obstacles = {site: _obstacle(nodes, aliased) for site, nodes in sites.items()}
        if ready := [site for site, obstacle in obstacles.items() if not obstacle]:
            yield Edit([module], partial(_convert, subject.model, ready, _can_store_weight(subject, module)))
        for obstacle in dict.fromkeys(filter(None, obstacles.values())):
            yield Declined([module], obstacle)


def _obstacle(nodes: list[Node], aliased: set[Value]) -> str | None:
    for node in nodes:
        if node.declared:
            return "it is opaque"
        if node.args.get("transposed") is True:
            return "there is no channels-last transposed convolution"
        if len(node.output.shape or ()) != 4 or (node.op == "convolution" and len(node.args["weight"].shape) != 4):
            return "its input is not a batch of 2-D maps"
        if node.output in aliased:
            return "its result may be written to through a view, which in another layout would be a copy"
    return None


def _before_a_shared_write(facts: Facts) -> set[Value]:
    """The maps that hand their layout on to a tensor whose reshaped or contiguous form has to be a view of it."""
    found = {node.args["self"] for node in facts.graph.find(ops.OVERWRITTEN) if _needs_a_view(node, facts)}
    for node in reversed(facts.graph.nodes):
        if not facts.flow.is_layer(node) and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _needs_a_view(overwritten: Node, facts: Facts) -> bool:
    """A slice is a view in any layout, so a write through slices alone is safe."""
    shown, writes = overwritten.args["self"], overwritten.args["written"]
    if shown not in facts.flow.depth:
        return False
    ends = [shown, *(ops.first_operand(write.producer) for write in writes if write.producer)]
    steps = [value.producer for end in ends if end for value in upstream(end, ops.moved_from)]
    return any(step and step.op in ops.RESHAPES for step in steps) or any(w.shape == shown.shape for w in writes)


def _can_store_weight(subject: Subject, name: str) -> bool:
    """Other code, such as a subclass that pads by the kernel's size, may count on OIHW."""
    cls, layer = type(subject.model.get_submodule(name)), subject.facts.layers.get(name)
    is_plain = all(getattr(cls, method, None) is getattr(nn.Conv2d, method) for method in ("forward", "_conv_forward"))
    return is_plain and layer is not None and not weight_obstacle(subject, layer)


def _convert(model: nn.Module, sites: list[Site], store_weight: bool) -> None:
    if store_weight:
        module: Any = model.get_submodule(sites[0].module)
        depthwise = _is_depthwise(module.weight, module.groups)
        set_parameter(module, "weight", module.weight.permute(TO_1HWO if depthwise else TO_OHWI), module.weight)
        intercept(model, sites[0], partial(_stored_convolution, depthwise))
    else:
        for site in sites:
            intercept(model, site, partial(_handle, _CONVERTERS[site.op]))
    cancel_layout_changes(model)


def _handle(converter: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """A converter takes the original's arguments, and gives None for a call that has no NHWC form."""
    if "input" in kwargs:
        args, kwargs = (kwargs["input"],), {key: arg for key, arg in kwargs.items() if key != "input"}
    x, *rest = args
    fits = x.dim() == 4 and (converter is not _convolution or func.__name__ == "conv2d")
    result = converter(to_nhwc(x), *rest, **kwargs) if fits else None
    return func(*args, **kwargs) if result is None else to_nchw(result)


def _stored_convolution(depthwise: bool, func: Any, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    if x.dim() != 4:
        return func(x, weight.permute(FROM_1HWO if depthwise else FROM_OHWI), *settings)
    return to_nchw(_run_convolution(depthwise, to_nhwc(x), weight, *settings))


def _convolution(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    depthwise = _is_depthwise(weight, groups)
    weight = weight.permute(TO_1HWO if depthwise else TO_OHWI)
    return _run_convolution(depthwise, x, weight, bias, stride, padding, dilation, groups)


def _run_convolution(
    depthwise: bool, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    packet = _OPS.depthwise_conv2d_nhwc if depthwise else _OPS.conv2d_nhwc
    op, padding = (packet.padding, padding) if isinstance(padding, str) else (packet.default, _pair(padding))
    return op(x, weight, bias, _pair(stride), padding, _pair(dilation), int(groups))


def _is_depthwise(weight: Tensor, groups: int) -> bool:
    with torch._C.DisableTorchFunction():  # under the tracer a size is a tensor, and testing it would be a branch
        return bool(groups > 1 and weight.shape[1] == 1)


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # with indices it is another op
) -> Tensor:
    return _OPS.max_pool2d_nhwc(x, *map(_pair, (kernel_size, stride or kernel_size, padding, dilation)), ceil_mode)


def _avg_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    window = map(_pair, (kernel_size, stride or kernel_size, padding))
    return _OPS.avg_pool2d_nhwc(x, *window, ceil_mode, count_include_pad, divisor_override)


def _adaptive_avg_pool(x: Tensor, output_size: Any) -> Tensor:
    sizes = [x.shape[axis] if size is None else size for axis, size in enumerate(_pair(output_size), 1)]
    return _OPS.adaptive_avg_pool2d_nhwc(x, sizes)


def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    if use_input_stats and running_mean is not None:  # training updates the statistics, which the op does not
        return None
    return _OPS.instance_norm_nhwc(x, weight, bias, running_mean, running_var, eps)


def _upsample_nearest(x: Tensor, output_size: Any, scale_factors: Any = None) -> Tensor:
    return _OPS.upsample_nearest2d_nhwc(x, output_size and _pair(output_size), scale_factors)


def _pair(setting: Any) -> list[Any]:
    parts = list(setting) if isinstance(setting, list | tuple) else [setting]
    return parts * 2 if len(parts) == 1 else parts


_CONVERTERS = {
    "convolution": _convolution,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "adaptive_avg_pool2d": _adaptive_avg_pool,
    "instance_norm": _instance_norm,
    "upsample_nearest2d": _upsample_nearest,
}
