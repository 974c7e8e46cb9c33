"""A LoRA adapter on SmolLM2-135M: the merged model against peft's, and its memory against the base's. Linux only.

python -m benchmarks.adapters TEXT
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.streaming import watched
from quant.sources.models.loading import load_model

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, LENGTH = 12, 96


def train(windows: torch.Tensor, folder: Path) -> None:
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), settings)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for window in windows:
        model(window[None], labels=window[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@torch.no_grad()
def compare(ids: torch.Tensor, adapter: Path) -> None:
    def by_peft(dtype: torch.dtype) -> peft.PeftModel:
        return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE, dtype=dtype), adapter)

    ours, merged = load_model(str(adapter)).model.float(), by_peft(torch.bfloat16).merge_and_unload().float()
    differing = sum(int((a != b).sum()) for a, b in zip(ours.parameters(), merged.parameters(), strict=True))
    print(f"{differing} of {ours.num_parameters():,} weights differ from those of peft's merge_and_unload().")
    others = {
        "peft's merged model": merged,
        "peft's model, not merged, in float32": by_peft(torch.float32),
        "the base": AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32),
    }
    for name, other in others.items():
        found, expected = ours(ids).logits, other(ids).logits
        print(f"Our logits are {(found - expected).norm() / expected.norm():.2e} from those of {name}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text.resolve()
    ids = AutoTokenizer.from_pretrained(BASE)(text.read_text()[:20_000], return_tensors="pt")["input_ids"][0]
    windows = ids[: (STEPS + 4) * LENGTH].view(-1, LENGTH)
    with tempfile.TemporaryDirectory() as scratch:
        train(windows[:STEPS], adapter := Path(scratch, "adapter"))
        compare(windows[STEPS:], adapter)
        options = ["--data", str(text), "--samples", "4", "--length", "64", "-r", "vllm-w8a16", "-o", "out"]
        for model in (BASE, "adapter") * 3:
            memory, seconds = watched(["quantize", model, *options], Path(scratch))
            print(f"{model}: {memory / 1e6:.0f} MB, {seconds:.1f} CPU s")


if __name__ == "__main__":
    main()
