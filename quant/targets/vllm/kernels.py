"""Which schemes vLLM loads, and which of them run on its usual kernels: Marlin and CUTLASS."""

from typing import NamedTuple

from .schemes import Numbers

GROUP_SIZES = (128, 64, 32)  # Marlin's
WEIGHT_BITS = (4, 8)  # Marlin's. Only 4 bits may have a zero point.
BLOCK = 128  # the side of a block of FP8 weights, and the size of a group of their inputs


class Objection(NamedTuple):
    message: str
    is_refusal: bool  # or else it loads, on a kernel that not every machine has


def objection(weights: Numbers | None, inputs: Numbers | None, kind: str = "linear") -> Objection | None:
    """What vLLM has against this scheme on a linear, an embedding or a block's experts."""
    if weights is None:
        return _refuses("inputs that are quantized without their weights")
    if kind == "embedding" and (inputs or not weights.is_integer):
        return _refuses("an embedding with anything but integer weights alone")
    if not weights.is_integer:
        return _against_floats(weights, inputs, kind == "experts")
    if inputs is None:
        return _against_weights_alone(weights)
    if weights.num_bits == 8:
        return _against_int8(weights, inputs, kind == "experts")
    is_w4a8 = (weights.num_bits, inputs.num_bits, inputs.per) == (4, 8, "token")
    if is_w4a8 and weights.symmetric and weights.per != "tensor":
        return _unusual("4-bit weights with 8-bit inputs")
    return _refuses(f"{weights.number_type} weights with {_named(inputs)} inputs")


def _against_weights_alone(weights: Numbers) -> Objection | None:
    if weights.per not in ("channel", "group"):
        return _refuses(f"integer weights per {weights.per} without quantized inputs")
    if not 2 <= weights.num_bits <= 8:
        return _refuses(f"{weights.number_type} weights")
    if weights.num_bits not in WEIGHT_BITS:
        return _unusual(f"{weights.number_type} weights")
    if weights.num_bits != 4 and not weights.symmetric:
        return _unusual(f"asymmetric {weights.number_type} weights")
    if weights.size not in (None, *GROUP_SIZES):
        return _unusual(f"groups of {weights.size}")
    return None


def _against_int8(weights: Numbers, inputs: Numbers, on_experts: bool) -> Objection | None:
    if inputs.number_type != "int8" or inputs.per != ("token" if inputs.dynamic else "tensor"):
        return _refuses(f"int8 weights with {_named(inputs)} inputs per {inputs.per}")
    if not weights.symmetric or weights.per not in ("channel", "tensor"):
        return _refuses("int8 inputs with weights that are asymmetric or in groups")
    if on_experts and not inputs.dynamic:
        return _refuses("static int8 inputs on experts")
    if on_experts and weights.per != "channel":
        return _refuses("int8 experts with one scale per tensor")
    return None


def _against_floats(weights: Numbers, inputs: Numbers | None, on_experts: bool) -> Objection | None:
    number_type = weights.number_type
    if inputs and (inputs.is_integer or (number_type == "nvfp4" and inputs.number_type != "nvfp4")):
        return _refuses(f"{number_type} weights with {inputs.number_type} inputs")
    if number_type in ("nvfp4", "mxfp4") or (weights.size == 32 and "uint8" in (weights.scale_dtype or "")):
        return None
    if number_type != "fp8" or weights.size:
        return _refuses(f"{weights} weights")
    if inputs and (inputs.number_type != "fp8" or (inputs.per == "group") != (weights.per == "block")):
        return _unusual(f"fp8 weights per {weights.per} with {_named(inputs)} inputs per {inputs.per}")
    if not on_experts:
        return None
    if inputs is None:
        return _refuses("fp8 experts without quantized inputs")
    if (weights.per, inputs.per) not in (("channel", "token"), ("tensor", "tensor"), ("block", "group")):
        return _refuses(f"fp8 experts with weights per {weights.per} and inputs per {inputs.per}")
    return None


def _named(inputs: Numbers) -> str:
    return f"{'dynamic' if inputs.dynamic else 'static'} {inputs.number_type}"


def _refuses(what: str) -> Objection:
    return Objection(f"vLLM refuses {what}", True)


def _unusual(what: str) -> Objection:
    return Objection(f"vLLM's usual kernels do not take {what}", False)
