"""Models whose weights accelerate keeps elsewhere, and fetches for each call."""

from typing import Any

from torch import Tensor, nn

_HOOK, _FORWARD = "_hf_hook", "_old_forward"
_GUARDED_METHODS = ("to", "cuda", "npu", "mlu", "sdaa", "musa", "xpu")  # accelerate wraps them with a warning


def offloading_hooks(model: nn.Module) -> list[Any]:
    return [vars(module)[_HOOK] for module in model.modules() if _HOOK in vars(module)]


def remove_offloading(twin: nn.Module) -> None:
    """From a copy, whose hooks are the original's. accelerate's own removal would load every weight."""
    for module in twin.modules():
        attributes = vars(module)
        if attributes.pop(_HOOK, None) is None:
            continue
        forward = attributes.pop(_FORWARD)
        attributes["forward"] = forward
        if getattr(forward, "__func__", None) is type(module).forward:
            del attributes["forward"]
        for name in _GUARDED_METHODS:
            attributes.pop(name, None)


def offloaded_tensor(model: nn.Module, name: str) -> Tensor | None:
    """A parameter or buffer from where its module's hook, or the nearest parent's, keeps it."""
    path = name.split(".")
    for depth in reversed(range(len(path))):
        hook = vars(model.get_submodule(".".join(path[:depth]))).get(_HOOK)
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                return each.weights_map[".".join(path[depth:])]  # type: ignore[no-any-return]
    return None
