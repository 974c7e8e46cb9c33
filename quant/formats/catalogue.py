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


def _ggml(name: str, bits: int, group_size: int, size: int, block_bytes: int, module: str = "types") -> Format:
    return Format(f"ggml.{module}.{name}", bits, Blocks(group_size, size, block_bytes))


# They round several weights together, which is only good with error feedback. Their bits are those of one
# weight by itself, so the three values of an IQ1 type count as 2.
LATTICE_FORMATS = {
    "iq1_s": _ggml("IQ1_S", 2, 32, 256, 50, "lattices"),
    "iq1_m": _ggml("IQ1_M", 2, 16, 256, 56, "lattices"),
    "iq2_xxs": _ggml("IQ2_XXS", 2, 32, 256, 66, "lattices"),
    "iq2_xs": _ggml("IQ2_XS", 2, 16, 256, 74, "lattices"),
    "iq2_s": _ggml("IQ2_S", 2, 16, 256, 82, "lattices"),
    "iq3_xxs": _ggml("IQ3_XXS", 3, 32, 256, 98, "lattices"),
    "iq3_s": _ggml("IQ3_S", 3, 32, 256, 110, "lattices"),
}

GGML_FORMATS = {
    "q2_k": _ggml("Q2_K", 2, 16, 256, 84),
    "q3_k": _ggml("Q3_K", 3, 16, 256, 110),
    "iq4_xs": _ggml("IQ4_XS", 4, 32, 256, 136),
    "q4_k": _ggml("Q4_K", 4, 32, 256, 144),
    "iq4_nl": _ggml("IQ4_NL", 4, 32, 32, 18),
    "q4_0": _ggml("Q4_0", 4, 32, 32, 18),
    "q4_1": _ggml("Q4_1", 4, 32, 32, 20),
    "q5_k": _ggml("Q5_K", 5, 32, 256, 176),
    "q5_0": _ggml("Q5_0", 5, 32, 32, 22),
    "q5_1": _ggml("Q5_1", 5, 32, 32, 24),
    "q6_k": _ggml("Q6_K", 6, 16, 256, 210),
    "q8_0": _ggml("Q8_0", 8, 32, 32, 34),
    **LATTICE_FORMATS,
}

FORMATS = {
    "int": Format("integer.Integer"),
    "affine": Format("affine.Affine"),
    "fp8": Format("fp8.Fp8", 8),
    "mxfp4": Format("mxfp4.Mxfp4", 4, Blocks(group_size=32, size=32, bytes=17)),
    "nvfp4": Format("nvfp4.Nvfp4", 4, Blocks(group_size=16, size=16, bytes=9, bytes_per_tensor=4)),
    **GGML_FORMATS,
}
