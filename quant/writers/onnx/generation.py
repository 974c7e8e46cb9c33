"""Splits a generating model into files with a key-value cache, under the names that Optimum uses."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import scratch
from analyzer.errors import brief

from ...evaluation.outputs import Outputs
from .axes import agree, resized
from .marks import marking
from .names import DECODER, DECODER_WITH_PAST, ENCODER, ENCODER_MASK, MODEL, PAST, PRESENT
from .signature import Axes, Signature

# Each size of the traced example is its own, so that the exporter takes none for another.
_BATCH, _NEW_TOKENS, _PAST_TOKENS = 2, 3, 5
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "labels"}
_OTHER_STATE = "the model does not run on a cache of keys and values"
_ENCODER_LENGTH = "encoder_sequence_length"
_NEW_LENGTH, _PAST_LENGTH, _TOTAL_LENGTH = "sequence_length", "past_sequence_length", "total_sequence_length"


class NoCache(Exception):
    """The model cannot be written with a cache."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


def _cache_argument(model: nn.Module) -> str:
    """transformers has renamed it. No name if the model takes no cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), "")


def _cache_in(result: Mapping[str, Any]) -> Any:
    return result["cache" if "cache" in result else "past_key_values"]


def signatures_of(model: Any, call: Arguments) -> dict[str, Signature]:
    """By the name of the file."""
    example = {name: resized(tensor, 0, _BATCH) for name, tensor in call.named_tensors(model)}
    is_split = model.config.is_encoder_decoder
    if not _cache_argument(model):
        raise NoCache(_OTHER_STATE)
    if not is_split and (others := example.keys() - _TEXT_INPUTS):
        raise NoCache(f"a decoder with a cache takes only tokens, but the example has {', '.join(sorted(others))}")
    with scratch(model), torch.no_grad(), marking(model):
        try:
            return (_EncoderDecoder if is_split else _Decoder)(model).signatures(example)
        except Exception as error:
            raise NoCache(f"{_OTHER_STATE} ({brief(error)})") from error


def _check_step(stepped: Outputs, whole: Tensor) -> None:
    """A state that the cache does not carry would make the files wrong, with no error."""
    if not agree((stepped["logits"],), (whole[:, _PAST_TOKENS:],)):
        raise ValueError("the logits change when the tokens are read in two steps")


class _Decoder:
    def __init__(self, model: Any) -> None:
        self.model = model

    def signatures(self, example: Outputs) -> dict[str, Signature]:
        tokens = resized(example["input_ids"], 1, _PAST_TOKENS + _NEW_TOKENS)
        prompt, rest = _in_two_steps(tokens)
        past = _as_past(self.run({"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}))
        inputs = {"input_ids": rest, "attention_mask": torch.ones_like(tokens), **past}
        _check_step(self.run(inputs), self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits)
        signature = _signature(self.run, inputs, attention_mask=_TOTAL_LENGTH)
        return {MODEL: replace(signature, sums={_TOTAL_LENGTH: (_PAST_LENGTH, _NEW_LENGTH)})}

    def run(self, inputs: Outputs) -> Outputs:
        tokens, mask = inputs["input_ids"], inputs["attention_mask"]
        settings = {_cache_argument(self.model): _cache(inputs, ""), "use_cache": True}
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            positions = (mask.cumsum(1) - 1).clamp(min=0)  # padding on the left takes no position
            settings["position_ids"] = positions.narrow(1, mask.shape[1] - tokens.shape[1], tokens.shape[1])
        result = self.model(input_ids=tokens, attention_mask=mask, **settings)
        return {"logits": result.logits, **_present({"": _cache_in(result)})}


class _EncoderDecoder:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.encoded: Any = None  # the encoder's result on the example

    def signatures(self, example: Outputs) -> dict[str, Signature]:
        source = {name: each for name, each in example.items() if not name.startswith("decoder_") and name != "labels"}
        self.encoded = self.model.get_encoder()(**source)
        states, mask = self.encoded[0], self.encoded.get("attention_mask", source.get("attention_mask"))
        masks = {} if mask is None else {ENCODER_MASK: mask}
        start = example.get("decoder_input_ids", torch.zeros(_BATCH, 1, dtype=torch.int64))
        tokens = resized(start, 1, _PAST_TOKENS + _NEW_TOKENS)
        prompt, rest = _in_two_steps(tokens)
        first = {"input_ids": prompt, "encoder_hidden_states": states, **masks}
        later = {"input_ids": rest, **masks, **_as_past(self.decode(first))}
        _check_step(self.decode(later), self.model(**source, decoder_input_ids=tokens).logits)
        # A mask over sound frames is longer than the encoder's result.
        is_aligned = mask is None or mask.shape == states.shape[:2]
        lengths = {"encoder_hidden_states": _ENCODER_LENGTH, ENCODER_MASK: _ENCODER_LENGTH if is_aligned else "frames"}
        return {
            ENCODER: Signature(lambda tensors: self.encode(dict(zip(source, tensors, strict=True))), source, {}),
            DECODER: _signature(self.decode, first, **lengths),
            DECODER_WITH_PAST: _signature(self.decode, later, **lengths),
        }

    def encode(self, inputs: Outputs) -> Outputs:
        """An encoder that shortens its input may give a mask for its own result."""
        result = self.model.get_encoder()(**inputs)
        masks = {ENCODER_MASK: result["attention_mask"]} if "attention_mask" in result else {}
        return {"last_hidden_state": result[0], **masks}

    def decode(self, inputs: Outputs) -> Outputs:
        from transformers import EncoderDecoderCache

        is_first = "encoder_hidden_states" in inputs
        if is_first:
            states = inputs["encoder_hidden_states"]
        else:  # the cache stands for them, and only their shape is read
            keys = inputs[f"{PAST}.0.encoder.key"]
            states = keys.new_zeros(()).expand(keys.shape[0], keys.shape[2], self.encoded[0].shape[-1])
        past = EncoderDecoderCache(_cache(inputs, ".decoder"), _cache(inputs, ".encoder"))
        settings, encoded = {_cache_argument(self.model): past}, {"last_hidden_state": states}
        if "attention_mask" in self.encoded:
            encoded["attention_mask"] = inputs[ENCODER_MASK]
        elif ENCODER_MASK in inputs:
            settings["attention_mask"] = inputs[ENCODER_MASK]
        result = self.model(
            encoder_outputs=type(self.encoded)(**encoded),
            decoder_input_ids=inputs["input_ids"],
            use_cache=True,
            **settings,
        )
        cache = _cache_in(result)
        sides = {".decoder": cache.self_attention_cache}
        if is_first:
            sides[".encoder"] = cache.cross_attention_cache
        return {"logits": result.logits, **_present(sides)}


def _in_two_steps(tokens: Tensor) -> tuple[Tensor, Tensor]:
    return tokens[:, :_PAST_TOKENS].contiguous(), tokens[:, _PAST_TOKENS:].contiguous()


def _signature(function: Callable[[Outputs], Outputs], inputs: Outputs, **lengths: str) -> Signature:
    def axes(name: str) -> Axes:
        if name.startswith(PAST):
            return {0: "batch_size", 2: _ENCODER_LENGTH if ".encoder." in name else _PAST_LENGTH}
        return {0: "batch_size", 1: lengths.get(name, _NEW_LENGTH)}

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


def _present(sides: Mapping[str, Any]) -> Outputs:
    """Layer by layer, since Optimum pairs these tensors with its own by their order."""
    outputs: Outputs = {}
    for index, layers in enumerate(zip(*(cache.layers for cache in sides.values()), strict=True)):
        for side, layer in zip(sides, layers, strict=True):
            outputs |= {f"{PRESENT}.{index}{side}.key": layer.keys, f"{PRESENT}.{index}{side}.value": layer.values}
    return outputs


def _as_past(outputs: Outputs) -> Outputs:
    return {name.replace(PRESENT, PAST): each.contiguous() for name, each in outputs.items() if name != "logits"}
