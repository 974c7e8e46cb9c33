"""How long planning takes, as ratios of CPU time measured in one run.

python -m benchmarks.planning speed [--cases DIR]    against a bare torch.jit.trace plus inlined_graph
python -m benchmarks.planning depth                  1,600 residual blocks against 160
python -m benchmarks.planning giants                 without weights, against torch.export on meta
"""

import argparse
import gc
import logging
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.jit._trace import trace

import quant
from analyzer.capture.inputs import read_example, tensors_in
from quant.sources.models.loading import load_model

from . import small_models

# Sizes from each model's published config.json.
GIANTS = {
    "Llama-3.1-405B": ("LlamaConfig", {
        "hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128,
        "num_key_value_heads": 8, "vocab_size": 128256,
    }),
    "Qwen3-235B": ("Qwen3MoeConfig", {
        "hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 1536, "num_hidden_layers": 94,
        "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "vocab_size": 151936,
    }),
    "DeepSeek-V3": ("DeepseekV3Config", {}),  # the class's defaults are this model's
}  # fmt: skip


def cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def best_of(rounds: int, *works: Callable[[], object]) -> list[float]:
    """Interleaved, so that a busy machine slows them alike."""
    return [min(times) for times in zip(*([cpu_seconds(work) for work in works] for _ in range(rounds)), strict=True)]


class Flat(nn.Module):
    """The least that the tracer needs: tensors in, tensors out."""

    def __init__(self, model: nn.Module, example) -> None:
        super().__init__()
        self.model, self.call = model, read_example(example)
        self.inputs = tuple(tensors_in((self.call.args, self.call.kwargs)))

    def forward(self, *tensors):
        remaining = iter(tensors)
        return tuple(tensors_in(self.call.map(lambda _: next(remaining))(self.model)))


def architectures(cases: str | None) -> Iterator[tuple[str, nn.Module, object]]:
    if cases:
        sys.path.insert(0, cases)
        import architectures

        yield from ((case.name, case.build().eval(), case.example()) for case in architectures.CASES)
    else:
        yield from ((name, *small_models.from_transformers(name)) for name in small_models.TRANSFORMERS[:60:4])


def speed(cases: str | None) -> None:
    ratios = []
    for name, model, example in architectures(cases):
        flat = Flat(model, example)
        bare, jit, eager = best_of(
            3,
            torch.no_grad()(lambda: trace(flat, flat.inputs, check_trace=False, strict=False).inlined_graph),  # noqa: B023
            *(lambda f=f: quant.make_plan(model, example, frontend=f) for f in ("jit", "eager")),  # noqa: B023
        )
        ratios.append((jit / bare, eager / bare))
        print(f"{name:20} bare trace {bare:6.3f} s   jit {jit / bare:.2f}   eager {eager / bare:.2f}", flush=True)
    jit, eager = map(statistics.median, zip(*ratios, strict=True))
    print(f"median of {len(ratios)}: jit {jit:.2f} (target 1.4), eager {eager:.2f} (target 0.33)")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        return torch.relu(x + self.b(torch.relu(self.norm(self.a(x)))))


def depth() -> None:
    models = [nn.Sequential(*(Block() for _ in range(count))).eval() for count in (160, 1600)]
    x = torch.randn(1, 4, 8, 8)
    for frontend in ("jit", "eager"):
        short, long = best_of(3, *(lambda m=m, f=frontend: quant.make_plan(m, x, frontend=f) for m in models))
        print(f"{frontend}: {short:.2f} s and {long:.2f} s, ratio {long / short:.1f} (target 12)")


def giant(name: str) -> None:
    import transformers

    config_class, sizes = GIANTS[name]
    with tempfile.TemporaryDirectory() as folder:
        getattr(transformers, config_class)(dtype="bfloat16", **sizes).save_pretrained(folder)
        source = load_model(folder, no_weights=True)
    plans = []
    ours = cpu_seconds(lambda: plans.append(quant.make_plan(source.model, source.example, "w4a16")))
    plans[0].to_yaml()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    inputs = {"input_ids": source.example["input_ids"].to("meta"), "use_cache": False}
    export = cpu_seconds(lambda: torch.export.export(source.model, (), inputs, strict=False))
    print(
        f"{name}: {plans[0].totals.params / 1e9:.0f}B parameters, peak {peak / 1e9:.2f} GB (target 1.5), "
        f"{ours:.1f} s against {export:.1f} s, {export / ours:.1f} times as fast (target 3)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["speed", "depth", "giants", *GIANTS])
    parser.add_argument("--cases", help="a folder whose architectures.py has CASES, each with build() and example()")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if args.part == "speed":
        speed(args.cases)
    elif args.part == "depth":
        depth()
    elif args.part == "giants":
        for name in GIANTS:  # peak memory is per process
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
    else:
        giant(args.part)


if __name__ == "__main__":
    main()
