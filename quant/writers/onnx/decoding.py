"""Generates from a folder of ONNX files, with their cache."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...evaluation.outputs import Outputs
from ...files import PathLike
from .names import DECODER, DECODER_WITH_PAST, ENCODER, ENCODER_MASK, PAST, PRESENT
from .session import Session, files_of


def has_cache(path: PathLike, first: Session) -> bool:
    """`first` is of the first of its files."""
    return Path(path, DECODER_WITH_PAST).exists() or any(name.startswith(PAST) for name in first.shapes)


def implied_inputs(inputs: Mapping[str, Tensor]) -> Outputs:
    """What a model of text assumes if it is not told, and other tools' files want to be told."""
    if (tokens := inputs.get("input_ids")) is None:
        return {}
    mask = inputs.get("attention_mask", torch.ones_like(tokens))
    positions = (mask.cumsum(-1) - 1).clamp(min=0)[..., -tokens.shape[-1] :]
    return {"attention_mask": mask, "token_type_ids": torch.zeros_like(tokens), "position_ids": positions}


class Decoder:
    """`start` reads a prompt, and each `step` then reads more tokens. Both return the logits of what they read."""

    def __init__(
        self, path: PathLike, session: Callable[[Path], Session] = Session, first: Session | None = None
    ) -> None:
        """`first` is of the first of its files, if that is open already."""
        first = first or session(files_of(path)[0])
        self.encoder = first if first.path.name == ENCODER else None
        self.first = session(Path(path, DECODER)) if self.encoder else first
        self.later = session(Path(path, DECODER_WITH_PAST)) if Path(path, DECODER_WITH_PAST).exists() else first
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
        inputs = {"input_ids": tokens, **self._state}
        outputs = session.run(implied_inputs(inputs) | inputs)
        logits = outputs.pop("logits")
        self._state |= {name.replace(PRESENT, PAST): tensor for name, tensor in outputs.items()}
        return logits
