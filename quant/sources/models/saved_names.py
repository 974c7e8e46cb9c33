"""How the tensors of a Hugging Face checkpoint map to those of its model.

transformers renames tensors as it loads them, stacks some (experts) and splits others. Its own rules are followed here.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter


@dataclass
class Conversion:
    """The saved tensors that together make one tensor of the model, or several."""

    first_name: str
    converter: "WeightConverter | None"  # None where one tensor is only renamed
    patterns: dict[str, str] = field(default_factory=dict)  # by saved name, the converter's pattern that it matched

    def apply(self, model: "PreTrainedModel", read_saved: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors, by their names in the model."""
        if self.converter is None:
            return {self.first_name: read_saved(next(iter(self.patterns)))}
        converter = copy.deepcopy(self.converter)
        for saved_name, pattern in self.patterns.items():
            converter.add_tensor(self.first_name, saved_name, pattern, read_saved(saved_name))
        made = converter.convert(self.first_name, model=model, config=model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def conversions(model: "PreTrainedModel", saved_names: Iterable[str]) -> list[Conversion]:
    """Groups the saved names as `from_pretrained` does. Those that the model has no place for are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    own, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, Conversion] = {}
    for saved_name in sorted(saved_names, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(saved_name, renamings, converters, prefix, own)
        if name not in own and saved_name in own:  # it was saved under the model's own name
            name, pattern = saved_name, None
        if name in own:
            conversion = found.setdefault(name, Conversion(name, by_pattern.get(pattern)))
            conversion.patterns[saved_name] = pattern or saved_name
    return list(found.values())
