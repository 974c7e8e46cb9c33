"""Counts the kernels that one block of Llama-3-8B would launch on an accelerator. It needs none.

python -m benchmarks.launches

Rounding is counted at the real widths, on tensors without content. The passes over the data are counted on a narrow
model, since they launch as many kernels at any width.
"""

import tempfile
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import LlamaConfig, LlamaForCausalLM

import quant
from quant.formats.layout import Layout
from quant.formats.tensor import fit_scales
from quant.plans.specs import WeightSpec
from quant.rounding.feedback import Correlations
from quant.rounding.weights import Unrounded, round_weights
from quant.runtime.quantizers import WeightQuantizer

SOURCES = [(4096, [4096, 1024, 1024]), (4096, [4096]), (4096, [14336, 14336]), (14336, [4096])]  # width and heights
WINDOWS, TOKENS = 128, 1024  # longer windows launch no more
FORMATS = {"q4_k": {"format": "q4_k"}, "int4 in groups of 128": {"bits": 4, "group_size": 128}}


class Counting(TorchDispatchMode):
    """Every op that is no view and no bare allocation. Results without content are worked out once for each shape."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self._known = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.count += not (func.is_view or "empty" in func.__name__)
        if func.is_view or not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta):
            return func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            return False  # no factorization fails
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        key = func, repr(tree_map_only(torch.Tensor, lambda each: (each.shape, each.dtype), (args, kwargs)))
        if key not in self._known:
            self._known[key] = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.empty_like, self._known[key])


def in_rounding(settings: dict) -> int:
    spec = WeightSpec(rounding="gptq", **settings)
    nearest = SimpleNamespace(fit=lambda _, weight, balance, importance: fit_scales(weight, spec, balance, importance))
    with Counting() as counting:
        for width, heights in SOURCES:
            layouts = [Layout((height, width), (1,)) for height in heights]
            weights = [
                Unrounded(WeightQuantizer(spec, each), torch.empty(each.shape, device="meta"), None) for each in layouts
            ]
            round_weights(weights, nearest, Correlations(torch.empty(1, width, width, device="meta"), WINDOWS * TOKENS))
    return counting.count


def in_passes(**options: bool) -> int:
    """What a second block adds to a whole run."""
    batches, counts = [{"input_ids": each} for each in torch.randint(32, (WINDOWS * 3 // 2, 1, TOKENS))], []
    for blocks in (1, 2):
        widths = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 1}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **widths)).eval()
        recipe = {"activations": "none", "weights": {"bits": 4, "rounding": "gptq"}}
        with tempfile.TemporaryDirectory() as folder, Counting() as counting:
            quant.quantize(model, batches, f"{folder}/out", recipe, check=False, **options)
        counts.append(counting.count)
    return counts[1] - counts[0]


def main() -> None:
    for name, settings in FORMATS.items():
        print(f"Rounding, {name}: {in_rounding(settings):,}", flush=True)
    print(f"Passes over the data: {in_passes():,}, or {in_passes(quick=True):,} with --quick")


if __name__ == "__main__":
    main()
