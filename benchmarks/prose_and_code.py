"""The text that language models are calibrated on, and their KL on two texts that calibration did not see."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .llama_cpp import CODE_START, JUDGED_WINDOWS
from .protocol import MODELS, WINDOW, mean_kl

MODEL = MODELS["smollm2"][0]
CALIBRATION_WINDOWS = 64
JUDGED_WINDOW = 512


class Texts:
    def __init__(self, data: Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.calibration_file = data / "wikitext2/calib.txt"
        windows = self._windows(self.calibration_file.read_text("utf-8"), CALIBRATION_WINDOWS * 3 // 2, WINDOW)
        self.calibration, self._spare = windows.split(CALIBRATION_WINDOWS)
        texts = {
            "wikitext": (data / "wikitext2/test.txt").read_text("utf-8"),
            "code": Path(argparse.__file__).read_text()[CODE_START:],
        }
        judged = [self._windows(text, JUDGED_WINDOWS[name], JUDGED_WINDOW) for name, text in texts.items()]
        self._judged = [(windows, _logits(self.model, windows)) for windows in judged]

    def batches(self) -> list[dict[str, Tensor]]:
        """For `quantize`, which keeps the second of every three for its check, and so calibrates on `calibration`."""
        threes = torch.stack([self.calibration[::2], self._spare, self.calibration[1::2]], 1)
        return [{"input_ids": ids[None]} for ids in threes.flatten(0, 1)]

    def kl(self, model: torch.nn.Module) -> str:
        """As two cells of a table: on prose, and on code."""
        return " | ".join(f"{mean_kl(reference, _logits(model, windows)):.4f}" for windows, reference in self._judged)

    def _windows(self, text: str, count: int, length: int) -> Tensor:
        ids = self._tokenizer(text[: 16 * count * length], return_tensors="pt", verbose=False)["input_ids"]
        return ids[0, : count * length].view(count, length)


@torch.no_grad()
def _logits(model: torch.nn.Module, windows: Tensor) -> list[Tensor]:
    return [model(input_ids=ids[None]).logits[0].float() for ids in windows]
