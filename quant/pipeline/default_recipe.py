"""Picks a recipe from the model's graph and the format of the output."""

from analyzer import Facts

from ..writers import FileFormat

_NOTABLE_SHARE = 0.1  # of the work. A transformer's patch embedding does less.


def default_recipe(facts: Facts, file_format: FileFormat) -> tuple[str, str]:
    """A built-in recipe's name, and the reason for it."""
    if file_format.convolutional_recipe is None:
        return file_format.recipe, f"it is the usual one for {file_format.name} files"
    macs = sum(layer.macs for layer in facts.layers.values()) or 1
    share = sum(layer.macs for layer in facts.layers.values() if layer.kind.startswith("conv")) / macs
    has_attention = any(product.role == "scores" for product in facts.products.values())
    is_mostly_convolutions = share > 0.5
    if file_format.mixed_recipe and share > _NOTABLE_SHARE and (has_attention or not is_mostly_convolutions):
        beside = "attention" if has_attention else "large linear layers"
        return file_format.mixed_recipe, f"convolutions do {share:.0%} of the layers' work, beside {beside}"
    name = file_format.convolutional_recipe if is_mostly_convolutions else file_format.recipe
    return name, f"the format is {file_format.name} and convolutions do {share:.0%} of the layers' work"
