"""Reads a folder by its own config, whichever tool wrote it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.errors import brief

from ...formats.fp4 import codes_of
from ...formats.mxfp4 import mxfp4_scales
from ...formats.packing import unpack_bits
from ...plans.plan import UNBOUNDED
from ...plans.specs import InputSpec
from ...runtime.quantizers import ActivationQuantizer
from ...sources.models.repository import read_json
from ...sources.models.shards import Shards
from ...targets.vllm.schemes import GroupScheme, Numbers
from ..hub_folder import weight_files
from .tensors import from_words

_FP4 = ("nvfp4", "mxfp4")
_OF_A_QUANTIZER = re.compile(
    r"\.(weight_(packed|shape|scale|zero_point|g_idx)|\w+_(global_scale|zero_point)|(input|[qkv])_scale)$"
)
_NOT_FOLLOWED = ("transform_config", "sparsity_config")


class CompressedFolder:
    """A float checkpoint, in which each quantized module has the weight that its tensors stand for."""

    def __init__(self, folder: Path, model: nn.Module, layers: Mapping[str, Sequence[str]]) -> None:
        """`layers` has the modules that each of the model's is saved as."""
        self._folder, self._files = folder, Shards(weight_files(folder))
        self._layers = {module: name for name, modules in layers.items() for module in modules}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        config = read_json(folder / "config.json")
        settings = config.get("quantization_config") or config.get("compression_config") or {}
        try:
            self._targets = self._read_groups(settings)
            self._cache = _numbers(settings.get("kv_cache_scheme"))
        except (ValidationError, AttributeError, KeyError, TypeError) as error:
            raise QuantplanError(f"Cannot read {folder / 'config.json'} ({brief(error)}). Copy it again.") from error
        saved = self._files.outline
        self._quantized = {name.removesuffix(".weight_scale") for name in saved if name.endswith(".weight_scale")}
        self.outline = {name: tensor for name, tensor in saved.items() if not _OF_A_QUANTIZER.search(name)}
        self.outline |= {f"{each}.weight": torch.empty(self._shape(each), device="meta") for each in self._quantized}

    def read(self, name: str) -> Tensor:
        module = name.removesuffix(".weight")
        return self._weight(module) if module in self._quantized else self._files.read(name)

    def input_of(self, module: str) -> ActivationQuantizer | None:
        if module not in self._quantized or not (numbers := self._scheme(module).inputs):
            return None
        quantizer = self._quantizer(numbers)
        if numbers.number_type == "nvfp4":
            quantizer.set_scale(self._part(module, "input_global_scale").reciprocal().reshape(()))
        elif not numbers.dynamic:
            quantizer.set_scale(self._part(module, "input_scale").reshape(()))
            if not numbers.symmetric:  # our codes start at 0, and theirs are signed
                quantizer.zero.fill_(int(self._part(module, "input_zero_point")) + 2 ** (numbers.num_bits - 1))
        return quantizer

    def cache_quantizer(self, scale: str) -> ActivationQuantizer | None:
        if not (self._cache and scale in self._files.outline):
            return None
        quantizer = self._quantizer(self._cache)
        quantizer.set_scale(self._files.read(scale).reshape(()))
        return quantizer

    def _read_groups(self, settings: Mapping[str, Any]) -> dict[str, GroupScheme]:
        """By target."""
        groups = list(settings["config_groups"].values())
        unfollowed = [key for key in _NOT_FOLLOWED if settings.get(key) and settings[key].get("format") != "dense"]
        if unfollowed := unfollowed + ["output_activations" for each in groups if each.get("output_activations")]:
            raise self._refusal(unfollowed[0])
        return {
            target: GroupScheme(_numbers(group.get("weights")), _numbers(group.get("input_activations")))
            for group in groups
            for target in group["targets"]
        }

    def _scheme(self, module: str) -> GroupScheme:
        """A name wins over a pattern, and that over a class."""
        names = module, self._layers.get(module, module)
        held = self._modules.get(names[1])
        classes = [each.__name__ for each in type(held).__mro__] if held else ["Linear"]
        by_name = (each for target, each in self._targets.items() if target in names)
        by_pattern = (
            each
            for target, each in self._targets.items()
            if target.startswith("re:") and any(re.match(target[3:], name) for name in names)
        )
        by_class = (each for target, each in self._targets.items() if target in classes)
        scheme = next((each for found in (by_name, by_pattern, by_class) for each in found if each.weights), None)
        if scheme is None:
            raise QuantplanError(f"The config in {self._folder} has no setting for {module}. Copy the folder again.")
        return scheme

    def _shape(self, module: str) -> Sequence[int]:
        packed = self._files.outline.get(f"{module}.weight_packed")
        if packed is None:
            return self._files.outline[f"{module}.weight"].shape
        is_fp4 = packed.dtype == torch.uint8
        return (len(packed), 2 * packed.shape[1]) if is_fp4 else self._part(module, "weight_shape").tolist()

    def _part(self, module: str, part: str) -> Tensor:
        if f"{module}.{part}" not in self._files.outline:
            raise QuantplanError(f"{self._folder} lacks the tensor {module}.{part}. Copy or download it again.")
        return self._files.read(f"{module}.{part}")

    def _weight(self, module: str) -> Tensor:
        numbers, (height, width) = self._scheme(module).weights, self.outline[f"{module}.weight"].shape
        assert numbers
        scale = self._part(module, "weight_scale").float()
        if numbers.number_type in _FP4:
            packed = self._part(module, "weight_packed")
            codes = codes_of(unpack_bits(packed.flatten(), 4, 2 * packed.numel(), signed=False).view(-1, width))
            is_nvfp4 = numbers.number_type == "nvfp4"
            scale = scale / self._part(module, "weight_global_scale") if is_nvfp4 else mxfp4_scales(scale)
        elif f"{module}.weight_packed" in self._files.outline:
            codes = from_words(self._part(module, "weight_packed"), numbers.num_bits, width)
        elif (codes := self._part(module, "weight")).element_size() > 1:
            raise self._refusal("weights that were saved before they were compressed")
        elif self._files.outline[f"{module}.weight_scale"].dtype == torch.uint8:
            scale = mxfp4_scales(scale)  # MXFP8 has the same exponents
        values = codes.float()
        if not numbers.symmetric:
            zero = self._part(module, "weight_zero_point")
            zero = from_words(zero.T, numbers.num_bits, height).T if zero.dtype == torch.int32 else zero
            values -= self._spread(zero, module, numbers)
        return values.mul_(self._spread(scale, module, numbers))

    def _spread(self, tensor: Tensor, module: str, numbers: Numbers) -> Tensor:
        """Scales or zero points, in a shape that broadcasts over the weight."""
        tensor, (height, width) = torch.atleast_2d(tensor), self.outline[f"{module}.weight"].shape
        if f"{module}.weight_g_idx" in self._files.outline:
            return tensor[:, self._part(module, "weight_g_idx").long()]
        rows, columns = numbers.block_structure if isinstance(numbers.block_structure, tuple) else (1, numbers.size)
        if tensor.numel() == 1 or not columns:
            return tensor
        return tensor.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:height, :width]

    def _quantizer(self, numbers: Numbers) -> ActivationQuantizer:
        settings: dict[str, Any] = {"format": "int" if numbers.is_integer else numbers.number_type}
        if numbers.number_type not in _FP4:
            mode = "dynamic" if numbers.dynamic else "static"
            settings |= {"bits": numbers.num_bits, "mode": mode, "granularity": numbers.per, "group_size": numbers.size}
        try:
            spec = InputSpec(**settings, asymmetric=not numbers.symmetric)
        except ValidationError as error:
            raise self._refusal(f"inputs or a cache in {numbers}") from error
        return ActivationQuantizer(spec, UNBOUNDED, torch.device("cpu"))

    def _refusal(self, what: str) -> QuantplanError:
        return QuantplanError(
            f"{self._folder} has {what}, which quantplan cannot follow. Load it with transformers, and give that model "
            "to `quant.evaluate`."
        )


def _numbers(settings: Mapping[str, Any] | None) -> Numbers | None:
    return Numbers.model_validate(settings) if settings else None
