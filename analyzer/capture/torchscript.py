"""Every touch of torch.jit. Torch 2.16 dropped its public names; the private ones are in all versions."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import _fuser, _script, _serialization, _trace


def is_public() -> bool:
    return "trace" in vars(torch.jit)


def is_scripted(module: object) -> bool:
    return isinstance(module, _script.ScriptModule)


def original_name(module: Any) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def load(path: str) -> nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecation notices
        module: nn.Module = _serialization.load(path, map_location="cpu")
    return module


def trace(function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor]) -> Any:
    """The inlined graph. Tracing a function, not a module, spares torch building a class per submodule."""
    # A check would run the model again.
    return _trace.trace(function, tuple(inputs), check_trace=False, strict=False).inlined_graph


def is_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def push_scope(name: str) -> None:
    if state := torch._C._get_tracing_state():
        state.push_scope(name)


def pop_scope() -> None:
    if state := torch._C._get_tracing_state():
        state.pop_scope()


@contextmanager
def paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def unoptimized() -> AbstractContextManager[None]:
    """Scripted code runs op by op, with nothing fused."""
    return _fuser.optimized_execution(False)
