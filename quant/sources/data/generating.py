"""Letting a model write: a copy that is quick at it, and the decoder inputs that it makes for itself."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from analyzer import QuantplanError
from analyzer.errors import brief, raise_if_out_of_memory

from ...execution.on_demand import on_demand
from ...progress import Tell, track
from ..models.source import Source, generates
from .samples import Sample, example_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MAX_DECODER_TOKENS = 64
_BATCH = 8


def runnable(source: Source, device: str | torch.device | None = None) -> AbstractContextManager[Any]:
    """The model, ready to run as a whole. The source's own is left as it is."""
    if source.weights == "none":
        raise QuantplanError(f"{source.name} cannot run without its weights. Drop --no-weights.")
    if source.read is None and not all(each.device.type == "cpu" for each in source.model.parameters()):
        return nullcontext(source.model)  # its owner has placed it
    return on_demand(source.model, source.read, torch.device(device or "cpu"))


def with_decoder_inputs(samples: Sequence[Sample], source: Source, tell: Tell) -> list[Sample]:
    """An encoder-decoder's decoder is fed what the model itself writes for each sample, as it will be in use."""
    names = [name for name in example_tensors(source) if name in samples[0]]
    written = [_one_step_behind(sample, source) for sample in samples]
    if generates(source.model):
        groups = _groups(samples, names)
        with runnable(source) as model:
            try:
                tracked = track(groups, "Decoding the data", len(groups))
                written = [ids for group in tracked for ids in _written(model, group, names)]
            except Exception as error:
                raise_if_out_of_memory(error)
                tell(f"{source.name} cannot generate ({brief(error)}), so its decoder is not fed its own words.")
    return [{**sample, "decoder_input_ids": ids[None]} for sample, ids in zip(samples, written, strict=True)]


def _groups(samples: Sequence[Sample], names: list[str]) -> list[list[Sample]]:
    """Neighbours that can run as one batch: text, which has a mask for its padding, or tensors of one shape."""

    def shapes(sample: Sample) -> list[torch.Size]:
        return [] if {"input_ids", "attention_mask"} == set(names) else [sample[name].shape for name in names]

    runs = [list(run) for _, run in itertools.groupby(samples, shapes)]
    return [run[start : start + _BATCH] for run in runs for start in range(0, len(run), _BATCH)]


def _written(model: "PreTrainedModel", group: list[Sample], names: list[str]) -> list[Tensor]:
    """For each sample, the tokens that the decoder read: its prompt and its answer, without the one that ends it."""
    inputs = {name: pad_sequence([sample[name][0] for sample in group], batch_first=True) for name in names}
    inputs = {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    most = min(_MAX_DECODER_TOKENS, (positions or 2 * _MAX_DECODER_TOKENS) // 2)
    made = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=most, return_dict_in_generate=True)
    end_tokens = model.generation_config.eos_token_id
    ends = torch.tensor([] if end_tokens is None else end_tokens, dtype=torch.long)
    rows = []
    for row in made["sequences"].cpu():
        has_ended = torch.isin(row[1:], ends).cumsum(0) > 0  # the first token may be an end token too, as BART's is
        rows.append(torch.cat([row[:1], row[1:][~has_ended]]))
    return rows


def _one_step_behind(sample: Sample, source: Source) -> Tensor:
    """For a model that cannot write, such as one without a head: the encoder's text, or else only the start token."""
    start = getattr(source.model.config, "decoder_start_token_id", None) or 0
    text = sample["input_ids"][0, :-1].tolist() if "input_ids" in sample else []
    return torch.tensor([start, *text])
