"""Splits a generating model into files with a key-value cache, under the names that Optimum uses."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import scratch

from ..evaluation.outputs import Outputs
from .axes import resized
from .marks import marking
from .names import DECODER, DECODER_WITH_PAST, ENCODER, MODEL, PAST, PRESENT
from .signature import Axes, Signature

# Each size of the traced example is its own, so that the exporter takes none for another.
_BATCH, _NEW_TOKENS, _PAST_TOKENS = 2, 3, 5


def generates(model: nn.Module) -> bool:
    """Whether it follows transformers' convention for generating with a cache."""
    can_generate = getattr(model, "can_generate", None)
    return bool(callable(can_generate) and can_generate() and _cache_argument(model))


def _cache_argument(model: nn.Module) -> str:
    """transformers has renamed it. No name if the model takes no cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), "")


def _cache_in(result: Mapping[str, Any]) -> Any:
    return result["cache" if "cache" in result else "past_key_values"]


def signatures_of(model: Any, call: Arguments) -> dict[str, Signature]:
    """By the name of the file."""
    example = {name: resized(tensor, 0, _BATCH) for name, tensor in call.named_tensors(model)}
    with scratch(model), torch.no_grad(), marking(model):
        if model.config.is_encoder_decoder:
            return _EncoderDecoder(model).signatures(example)
        if others := example.keys() - {"input_ids", "attention_mask", "position_ids", "token_type_ids", "labels"}:
            raise QuantplanError(
                f"A decoder with a cache takes only tokens, but the example has {', '.join(sorted(others))}. "
                "Give an example of text alone, or write one file with -o model.onnx."
            )
        return {MODEL: _Decoder(model).signature(example["input_ids"])}


class _Decoder:
    def __init__(self, model: Any) -> None:
        self.model = model

    def signature(self, tokens: Tensor) -> Signature:
        prompt = resized(tokens, 1, _PAST_TOKENS)
        past = _as_past(self.run({"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}))
        mask = torch.ones(_BATCH, _PAST_TOKENS + _NEW_TOKENS, dtype=torch.int64)
        inputs = {"input_ids": resized(tokens, 1, _NEW_TOKENS), "attention_mask": mask, **past}
        return _signature(self.run, inputs, attention_mask="total_sequence_length")

    def run(self, inputs: Outputs) -> Outputs:
        tokens, mask = inputs["input_ids"], inputs["attention_mask"]
        settings = {_cache_argument(self.model): _cache(inputs, ""), "use_cache": True}
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            positions = (mask.cumsum(1) - 1).clamp(min=0)  # padding on the left takes no position
            settings["position_ids"] = positions.narrow(1, mask.shape[1] - tokens.shape[1], tokens.shape[1])
        result = self.model(input_ids=tokens, attention_mask=mask, **settings)
        return {"logits": result.logits, **_present(_cache_in(result), "")}


class _EncoderDecoder:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.width = 0  # of the encoder's states

    def signatures(self, example: Outputs) -> dict[str, Signature]:
        source = {name: each for name, each in example.items() if not name.startswith("decoder_") and name != "labels"}
        states = self.encode(source)["last_hidden_state"]
        self.width = states.shape[-1]
        tokens = example.get("decoder_input_ids", torch.zeros(_BATCH, 1, dtype=torch.int64))
        # A mask over sound frames does not fit the encoder's shorter output.
        mask = source.get("attention_mask")
        masks = {"encoder_attention_mask": mask} if mask is not None and mask.shape == states.shape[:2] else {}
        first = {"input_ids": resized(tokens, 1, _PAST_TOKENS), "encoder_hidden_states": states, **masks}
        later = {"input_ids": resized(tokens, 1, _NEW_TOKENS), **masks, **_as_past(self.decode(first))}
        lengths = dict.fromkeys(("encoder_hidden_states", "encoder_attention_mask"), "encoder_sequence_length")
        return {
            ENCODER: Signature(lambda tensors: self.encode(dict(zip(source, tensors, strict=True))), source, {}),
            DECODER: _signature(self.decode, first, **lengths),
            DECODER_WITH_PAST: _signature(self.decode, later, **lengths),
        }

    def encode(self, inputs: Outputs) -> Outputs:
        return {"last_hidden_state": self.model.get_encoder()(**inputs)[0]}

    def decode(self, inputs: Outputs) -> Outputs:
        from transformers import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        is_first = "encoder_hidden_states" in inputs
        if is_first:
            states = inputs["encoder_hidden_states"]
        else:  # the cache stands for them, and only their shape is read
            keys = inputs[f"{PAST}.0.encoder.key"]
            states = keys.new_zeros(()).expand(keys.shape[0], keys.shape[2], self.width)
        past = EncoderDecoderCache(_cache(inputs, ".decoder"), _cache(inputs, ".encoder"))
        settings = {_cache_argument(self.model): past}
        if "encoder_attention_mask" in inputs:
            settings["attention_mask"] = inputs["encoder_attention_mask"]
        result = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=inputs["input_ids"],
            use_cache=True,
            **settings,
        )
        cache = _cache_in(result)
        outputs = {"logits": result.logits, **_present(cache.self_attention_cache, ".decoder")}
        return outputs | _present(cache.cross_attention_cache, ".encoder") if is_first else outputs


def _signature(function: Callable[[Outputs], Outputs], inputs: Outputs, **lengths: str) -> Signature:
    def axes(name: str) -> Axes:
        if name.startswith(PAST):
            return {0: "batch_size", 2: "encoder_sequence_length" if ".encoder." in name else "past_sequence_length"}
        return {0: "batch_size", 1: lengths.get(name, "sequence_length")}

    declared = {name: axes(name) for name in inputs}
    return Signature(lambda tensors: function(dict(zip(inputs, tensors, strict=True))), inputs, declared)


def _cache(inputs: Outputs, side: str) -> object:
    """Every layer keeps its whole past. A sliding window is left to the mask."""
    from transformers import DynamicCache

    cache = DynamicCache()
    layer = 0
    while f"{PAST}.{layer}{side}.key" in inputs:
        cache.update(inputs[f"{PAST}.{layer}{side}.key"], inputs[f"{PAST}.{layer}{side}.value"], layer)
        layer += 1
    return cache


def _present(cache: Any, side: str) -> Outputs:
    outputs: Outputs = {}
    for index, layer in enumerate(cache.layers):
        outputs |= {f"{PRESENT}.{index}{side}.key": layer.keys, f"{PRESENT}.{index}{side}.value": layer.values}
    return outputs


def _as_past(outputs: Outputs) -> Outputs:
    return {name.replace(PRESENT, PAST): each.contiguous() for name, each in outputs.items() if name != "logits"}
