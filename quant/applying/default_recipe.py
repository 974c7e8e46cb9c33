"""Picks a recipe from the model's graph and the format of the output."""

from analyzer import Facts

from ..writers import FileFormat


def default_recipe(facts: Facts, file_format: FileFormat) -> tuple[str, str]:
    """A built-in recipe's name, and the reason for it."""
    if file_format.convolutional_recipe is None:
        return file_format.recipe, f"it is the usual one for {file_format.name} files"
    macs = sum(layer.macs for layer in facts.layers.values()) or 1
    share = sum(layer.macs for layer in facts.layers.values() if layer.kind.startswith("conv")) / macs
    name = file_format.convolutional_recipe if share > 0.5 else file_format.recipe
    return name, f"the format is {file_format.name} and convolutions do {share:.0%} of the layers' work"
