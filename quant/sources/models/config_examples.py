"""An example input for a transformers model, from its config and the arguments of its forward."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import QuantplanError, capture

from .shapes import random_tensor

Inputs = dict[str, Tensor]

_TOKENS = 16
_DEFAULT_SIDE = 224
_SAMPLES = 16_000  # one second of speech
_FRAMES = 128


def example_for(model: nn.Module) -> Inputs:
    config = getattr(model, "config", None)
    if not hasattr(config, "model_type"):
        raise QuantplanError("This model has no config that tells its input. Give one, as in --input 1x3x224x224.")
    candidates = list(_candidates(model, config))
    if not candidates:
        raise QuantplanError(
            f"Cannot work out the input of {type(model).__name__}. Give it, as in --input input_ids=1x16:int64."
        )
    return first_that_runs(model, candidates)


def first_that_runs(model: nn.Module, candidates: list[Inputs]) -> Inputs:
    """A config does not always tell the layout. If none runs, the first one's error will show."""
    return next((inputs for inputs in candidates if len(candidates) > 1 and _runs(model, inputs)), candidates[0])


def _candidates(model: nn.Module, config: Any) -> Iterator[Inputs]:
    """With every modality that the model takes first, then with fewer."""
    takes = set(inspect.signature(model.forward).parameters)
    seq2seq = getattr(config, "is_encoder_decoder", False)
    text = _text(config, "input_ids") if "input_ids" in takes else {}
    decoder = _text(config, "decoder_input_ids") if "decoder_input_ids" in takes and seq2seq else {}
    options = [
        [*filter(None, (_with_placeholders(model, config, kind, inputs) for inputs in layouts)), None]
        for kind, layouts in (("image", _images(config, takes)), ("audio", _sounds(config, takes)))
    ]
    for media in itertools.product(*options):
        chosen = [each for each in media if each]
        inputs = dict(text)
        for tensors, placeholders in chosen:
            inputs |= tensors
            if text:
                ids = inputs["input_ids"]
                inputs["input_ids"] = torch.cat([ids[:, :1], placeholders, ids[:, 1:]], 1)
        if text and "mm_token_type_ids" in takes and "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).long()
        if text and "attention_mask" in takes:
            full = torch.ones_like(inputs["input_ids"])
            # Without any padding, models skip the code that handles it. But some cannot merge media into padded text.
            for mask in (nn.functional.pad(full[:, 1:], (0, 1)), *[full] * bool(chosen)):
                yield inputs | {"attention_mask": mask} | decoder
        elif inputs:
            yield inputs | decoder


def special_tokens(config: Any) -> set[int]:
    return {value for key, value in vars(config).items() if "token_i" in key and type(value) is int}


def _setting(config: Any, parts: tuple[str, ...], *names: str) -> Any:
    """The first of these settings, in the config's parts or else in itself."""
    configs = [*(getattr(config, part, None) for part in parts), config]
    return next((value for each in configs for name in names if (value := getattr(each, name, None))), None)


def _text(config: Any, name: str) -> Inputs:
    parts = ("text_config", "decoder")
    vocabulary = _setting(config, parts, "vocab_size") or 100
    special = special_tokens(config)
    usable = [token for token in range(min(5, vocabulary - 1), min(vocabulary, 100)) if token not in special]
    limit = _setting(config, parts, "max_position_embeddings") or 0
    length = min(_TOKENS, limit // 2) if limit > 3 else _TOKENS
    return {name: torch.tensor([[usable[7 * position % len(usable)] for position in range(length)]])}


def _images(config: Any, takes: set[str]) -> Iterator[Inputs]:
    def setting(*names: str) -> Any:
        return _setting(config, ("vision_config", "encoder", "backbone_config"), *names)

    if "pixel_values" not in takes:
        return
    channels = setting("num_channels", "in_channels", "in_chans") or 3
    if "image_grid_thw" in takes:  # patches come flattened, with their grid beside them
        side = 2 * (setting("spatial_merge_size") or 2)
        width = channels * (setting("temporal_patch_size") or 1) * setting("patch_size") ** 2
        yield {"pixel_values": random_tensor(side * side, width), "image_grid_thw": torch.tensor([[1, side, side]])}
        return
    size = setting("image_size") or _DEFAULT_SIDE
    image = (channels, *((size, size) if isinstance(size, int) else size))
    if "aspect_ratio_ids" in takes:  # one image, padded to a fixed number of tiles
        tiles = setting("max_num_tiles") or 1
        ratios = {"aspect_ratio_ids": torch.ones(1, 1).long(), "aspect_ratio_mask": torch.ones(1, 1, tiles).long()}
        yield {"pixel_values": random_tensor(1, 1, tiles, *image), **ratios}
    yield {"pixel_values": random_tensor(1, *image)}
    if "image_sizes" in takes:
        sizes = {"image_sizes": torch.tensor([image[1:]])}
        yield {"pixel_values": random_tensor(1, *image), **sizes}
        yield {"pixel_values": random_tensor(1, 3, *image), **sizes}  # an overview and its tiles
    elif "input_ids" in takes or setting("num_frames"):  # a list of images, or the frames of a video
        yield {"pixel_values": random_tensor(1, setting("num_frames") or 1, *image)}


def _sounds(config: Any, takes: set[str]) -> Iterator[Inputs]:
    def setting(*names: str) -> Any:
        return _setting(config, ("audio_config", "encoder_config", "encoder"), *names)

    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size") or 80
    if "input_features" in takes:
        frames = 2 * (setting("max_source_positions") or _FRAMES // 2)
        mask = {"feature_attention_mask": torch.ones(1, frames).long()} if "feature_attention_mask" in takes else {}
        yield {"input_features": random_tensor(1, bins, frames), **mask}
        yield {"input_features": random_tensor(1, _FRAMES, bins)}
    elif "input_values" in takes:
        yield {"input_values": random_tensor(1, _SAMPLES)}
        yield {"input_values": random_tensor(1, setting("audio_channels") or 1, _SAMPLES)}
        yield {"input_values": random_tensor(1, setting("max_length") or _FRAMES, bins)}


def _with_placeholders(model: nn.Module, config: Any, kind: str, inputs: Inputs) -> tuple[Inputs, Tensor] | None:
    """A language model wants one special token for each feature that its encoder makes of the input."""
    token = _setting(config, (), f"{kind}_token_id", f"{kind}_token_index")
    method = f"get_{kind}_features"
    if token is None:
        return inputs, torch.empty(1, 0, dtype=torch.long)
    owner = next((module for module in model.modules() if hasattr(module, method)), None)
    if owner is None:
        return inputs, torch.full((1, 1), token)
    try:
        features = capture(_Features(owner, method), inputs, "eager").outputs
    except QuantplanError:
        return None  # not this layout
    return inputs, torch.full((1, sum(value.numel // (value.shape or (1,))[-1] for value in features)), token)


class _Features(nn.Module):
    """Lets `capture` run the encoder alone, which it can do without weights."""

    def __init__(self, owner: nn.Module, method: str) -> None:
        super().__init__()
        self.owner, self.method = owner, method

    def forward(self, **inputs: Tensor) -> Any:
        features = getattr(self.owner, self.method)(**inputs)
        return getattr(features, "pooler_output", features)


def _runs(model: nn.Module, inputs: Inputs) -> bool:
    try:
        capture(model, inputs, "eager")
    except QuantplanError:
        return False
    return True
