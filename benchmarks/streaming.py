"""Memory and time of `apply` and `tune` against a model's size, on random bfloat16 Llamas. Linux only.

python -m benchmarks.streaming depth     apply at 8 and 80 blocks
python -m benchmarks.streaming tune      tune at 4 and 40 blocks, and apply at 40
python -m benchmarks.streaming wide      apply on two blocks of Llama-3-8B's widths
python -m benchmarks.streaming logits    apply with Qwen's vocabulary, on windows of 2,048 tokens
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import quant

NARROW = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "vocab_size": 2048}
WIDE = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    "vocab_size": 128256,
}  # fmt: skip
RECIPE = {"extends": "w4a16", "weights": {"rounding": "gptq"}}
WINDOWS, LENGTH = 12, 128

# Imports take the same seconds at any size, so they are left out of the time.
TIMED_COMMAND = """
import os; os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # as the command's own entry point does
import sys, time, torch, quant.pipeline
from transformers import LlamaForCausalLM
from quant.cli.app import run
torch.set_num_threads(1)
start = time.process_time()
status = run(sys.argv[1:])
print("CPU seconds:", time.process_time() - start)
sys.exit(status)
"""


class Cost(NamedTuple):
    weights: int  # in bytes
    memory: int  # the peak of private memory, which leaves out files that are only mapped
    seconds: float


def measure(sizes: dict[str, int], blocks: int, command: str, windows: int = WINDOWS, length: int = LENGTH) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        weights = write_model(sizes, blocks, folder)
        ids = np.random.default_rng(0).integers(sizes["vocab_size"], size=(windows, length))
        np.savez(folder / "data.npz", input_ids=ids, attention_mask=np.ones_like(ids))
        options = {
            "apply": "--plan plan.yaml -o out",
            "tune": "-r w4a16 --weight-bits 6 --cache cache -o tuned.yaml",
        }[command]
        memory, seconds = watched(f"{command} model --data data.npz --samples 8 {options}".split(), folder)
    cost = Cost(weights, memory, seconds)
    print(f"{command}, {blocks} blocks: {weights / 1e6:.0f} MB of weights, {memory / 1e6:.0f} MB, {seconds:.1f} CPU s")
    return cost


def write_model(sizes: dict[str, int], blocks: int, folder: Path) -> int:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=blocks)).bfloat16().eval()
    quant.make_plan(model, {"input_ids": torch.ones(1, 8).long()}, RECIPE).save(folder / "plan.yaml")
    torch.manual_seed(0)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.03, 0.03) if parameter.dim() > 1 else parameter.data.fill_(1)
    model.save_pretrained(folder / "model", max_shard_size="200MB")
    return sum(parameter.nbytes for parameter in model.parameters())


def watched(arguments: list[str], folder: Path) -> tuple[int, float]:
    with open(folder / "log", "w") as log:
        child = subprocess.Popen([sys.executable, "-c", TIMED_COMMAND, *arguments], cwd=folder, stdout=log, stderr=log)
    peak = 0
    while child.poll() is None:
        if found := re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{child.pid}/status").read_text()):
            peak = max(peak, 1024 * int(found[1]))
        time.sleep(0.02)
    printed = (folder / "log").read_text()
    if child.returncode:
        raise SystemExit(printed[-2000:])
    return peak, float(printed.rpartition("CPU seconds:")[2].split()[0])


def compare(small: Cost, large: Cost) -> None:
    growth = (large.memory - small.memory) / (large.weights - small.weights)
    print(
        f"Memory grows by {growth:.2f} bytes per byte of weights, and time {large.seconds / small.seconds:.1f} times."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("depth", "tune", "wide", "logits"))
    what = parser.parse_args().what
    if what == "depth":
        compare(measure(NARROW, 8, "apply"), measure(NARROW, 80, "apply"))
    elif what == "tune":
        compare(measure(NARROW, 4, "tune"), deep := measure(NARROW, 40, "tune"))
        print(f"tune takes {deep.seconds / measure(NARROW, 40, 'apply').seconds:.1f} times one apply.")
    elif what == "wide":
        measure(WIDE, 2, "apply", windows=3)
    else:
        measure(NARROW | {"vocab_size": 151936}, 2, "apply", windows=3, length=2048)


if __name__ == "__main__":
    main()
