"""Generates from a folder of ONNX files, with their cache."""

from pathlib import Path

import torch
from torch import Tensor

from ...evaluation.outputs import Outputs
from ...files import PathLike
from .names import DECODER, DECODER_WITH_PAST, ENCODER, ENCODER_MASK, MODEL, PAST, PRESENT
from .session import Session


def has_cache(path: PathLike) -> bool:
    import onnx

    if Path(path, DECODER_WITH_PAST).exists() or not Path(path, MODEL).exists():
        return Path(path, DECODER_WITH_PAST).exists()
    inputs = onnx.load(Path(path, MODEL), load_external_data=False).graph.input
    return any(each.name.startswith(PAST) for each in inputs)


class Decoder:
    """`start` reads a prompt, and each `step` then reads more tokens. Both return the logits of what they read."""

    def __init__(self, folder: PathLike) -> None:
        self.encoder = Session(Path(folder, ENCODER)) if Path(folder, ENCODER).exists() else None
        self.first = Session(Path(folder, DECODER if self.encoder else MODEL))
        self.later = Session(Path(folder, DECODER_WITH_PAST)) if self.encoder else self.first
        self.prompt_name = "decoder_input_ids" if self.encoder else "input_ids"
        self._state: Outputs = {}

    def start(self, **inputs: Tensor) -> Tensor:
        """Takes the model's own inputs, by name."""
        prompt = inputs[self.prompt_name]
        if self.encoder:
            encoded = self.encoder.run(inputs)
            self._state = {"encoder_hidden_states": encoded["last_hidden_state"]}
            if (mask := encoded.get(ENCODER_MASK, inputs.get("attention_mask"))) is not None:
                self._state[ENCODER_MASK] = mask
        else:
            shapes = {name: shape for name, shape in self.first.shapes.items() if name.startswith(PAST)}
            self._state = {name: torch.zeros(len(prompt), shape[1], 0, shape[3]) for name, shape in shapes.items()}
            self._state["attention_mask"] = inputs.get("attention_mask", torch.ones_like(prompt))
        return self._run(self.first, prompt)

    def step(self, tokens: Tensor) -> Tensor:
        if not self.encoder:
            self._state["attention_mask"] = torch.cat([self._state["attention_mask"], torch.ones_like(tokens)], 1)
        return self._run(self.later, tokens)

    def generate(self, count: int, /, **inputs: Tensor) -> Tensor:
        """The next `count` tokens, each the likeliest. It does not stop at an end token."""
        tokens = [self.start(**inputs)[:, -1:].argmax(-1)]
        for _ in range(count - 1):
            tokens.append(self.step(tokens[-1]).argmax(-1))
        return torch.cat(tokens, 1)

    def __call__(self, **inputs: Tensor) -> Outputs:
        """The model's logits, with the second half of the tokens read through the cache."""
        tokens = inputs[self.prompt_name]
        half = (tokens.shape[1] + 1) // 2
        own = {self.prompt_name} if self.encoder else {self.prompt_name, "attention_mask"}
        logits = [self.start(**{name: each[:, :half] if name in own else each for name, each in inputs.items()})]
        if half < tokens.shape[1]:
            logits.append(self.step(tokens[:, half:]))
        return {"logits": torch.cat(logits, 1)}

    def _run(self, session: Session, tokens: Tensor) -> Tensor:
        outputs = session.run({"input_ids": tokens, **self._state})
        logits = outputs.pop("logits")
        self._state |= {name.replace(PRESENT, PAST): tensor for name, tensor in outputs.items()}
        return logits
