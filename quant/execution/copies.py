"""Copies of a model that never run the original's modules."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import tensors_in
from analyzer.errors import brief

from .offloading import offloading_hooks, remove_offloading

Memo = dict[int, Any]  # as `deepcopy` keeps it: from an object's id to its copy


def copy_model(model: nn.Module, share_weights: bool = False) -> nn.Module:
    """`deepcopy`, also of hooks and lambdas that close over the model, and of weights that a hook computes.

    With `share_weights`, the copy's parameters are the same memory. Offloaded ones are left on the meta device.
    """
    held = [item for module in model.modules() for item in vars(module).values() if isinstance(item, Tensor | dict)]
    memo: Memo = {id(item): item.detach().clone() for item in tensors_in(held) if not item.is_leaf}
    memo |= {id(hook): hook for hook in offloading_hooks(model)}
    if share_weights:
        memo |= {id(each): nn.Parameter(each.data, each.requires_grad) for each in model.parameters()}
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise QuantplanError(f"The model cannot be copied ({brief(error)}). Remove what it cannot copy.") from error
    remove_offloading(twin)
    for module in twin.modules():
        _rebind_within(vars(module), memo)
    return twin


def _rebind_within(container: dict[Any, Any] | list[Any], memo: Memo) -> None:
    """In place, since a hook's handle points at the very container."""
    for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if type(item) in (dict, OrderedDict, list):
            if item is not container:
                _rebind_within(item, memo)
        elif isinstance(item, FunctionType | MethodType | partial):
            container[key] = _rebound(item, memo)


def _rebound(item: Any, memo: Memo) -> Any:
    """`deepcopy` leaves a function as it is, so what the function holds is still the original's."""
    if id(item) in memo and not isinstance(item, partial):
        return memo[id(item)]
    if isinstance(item, FunctionType):
        return _rebound_function(item, memo)
    if isinstance(item, MethodType):
        return MethodType(_rebound(item.__func__, memo), _rebound(item.__self__, memo))
    if isinstance(item, partial):
        keywords = {key: _rebound(value, memo) for key, value in item.keywords.items()}
        twin = partial(_rebound(item.func, memo), *(_rebound(arg, memo) for arg in item.args), **keywords)
        vars(twin).update(vars(item))
        return twin
    if type(item) in (list, tuple) and any(id(each) in memo for each in item):
        return type(item)(_rebound(each, memo) for each in item)
    return item


def _rebound_function(function: FunctionType, memo: Memo) -> Callable[..., Any]:
    memo[id(function)] = function  # it may hold itself
    cells = tuple(_rebound_cell(cell, memo) for cell in function.__closure__ or ())
    defaults = tuple(_rebound(each, memo) for each in function.__defaults__ or ())
    keywords = {key: _rebound(each, memo) for key, each in (function.__kwdefaults__ or {}).items()}
    old = (*(function.__closure__ or ()), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if any(new is not kept for new, kept in zip((*cells, *defaults, *keywords.values()), old, strict=True)):
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
        twin.__kwdefaults__ = keywords
        vars(twin).update(vars(function))
        memo[id(function)] = twin
    return memo[id(function)]  # type: ignore[no-any-return]


def _rebound_cell(cell: CellType, memo: Memo) -> CellType:
    if cell == CellType():  # a variable that was never set
        return cell
    content = _rebound(cell.cell_contents, memo)
    return cell if content is cell.cell_contents else CellType(content)
