"""One row for each number format: all that planning needs to know of it."""

from typing import NamedTuple


class Blocks(NamedTuple):
    """The fixed shape of a format that stores its weights in blocks."""

    group_size: int  # weights that share a scale
    size: int  # weights in one block. A layer's width must be a multiple of it.
    bytes: int  # of one block, with its scales
    bytes_per_tensor: int = 0


class Format(NamedTuple):
    implementation: str  # "module.Class" in this package
    bits: int | None = None  # None if the plan chooses them
    blocks: Blocks | None = None  # None if the plan chooses the groups and the type of their scales


FORMATS = {
    "int": Format("integer.Integer"),
    "fp8": Format("fp8.Fp8", 8),
    "mxfp4": Format("mxfp4.Mxfp4", 4, Blocks(group_size=32, size=32, bytes=17)),
    "nvfp4": Format("nvfp4.Nvfp4", 4, Blocks(group_size=16, size=16, bytes=9, bytes_per_tensor=4)),
}
