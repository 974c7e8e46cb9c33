"""The schemes that compressed-tensors 0.20 has names for."""

from ....targets.vllm.schemes import GroupScheme, Numbers

_NVFP4 = Numbers(num_bits=4, type="float", strategy="tensor_group", group_size=16)
_FP8_TOKENS = Numbers(type="float", strategy="token", dynamic=True)
_FP8_GROUPS = Numbers(type="float", strategy="group", group_size=128, dynamic=True)


def _integers(weight_bits: int, input_bits: int) -> GroupScheme:
    inputs = Numbers(num_bits=input_bits, strategy="token", dynamic=True) if input_bits < 16 else None
    if (weight_bits, input_bits) == (8, 8):
        return GroupScheme(Numbers(strategy="channel"), inputs)
    return GroupScheme(Numbers(num_bits=weight_bits, strategy="group", group_size=128), inputs)


def _mx(bits: int, dynamic: bool = False) -> Numbers:
    return Numbers(
        num_bits=bits, type="float", strategy="group", group_size=32, dynamic=dynamic, scale_dtype="torch.uint8"
    )


PRESETS = {
    **{
        f"W{weights}A{inputs}": _integers(weights, inputs)
        for weights in range(2, 9)
        for inputs in (4, 8, 16)
        if inputs > 4 or weights <= 4
    },
    "UNQUANTIZED": GroupScheme(),
    "INT8": _integers(8, 8),
    "W4A16_ASYM": GroupScheme(Numbers(num_bits=4, strategy="group", group_size=128, symmetric=False)),
    "W4AFP8": GroupScheme(_integers(4, 16).weights, _FP8_TOKENS),
    "FP8": GroupScheme(Numbers(type="float", strategy="tensor"), Numbers(type="float", strategy="tensor")),
    "FP8_DYNAMIC": GroupScheme(Numbers(type="float", strategy="channel"), _FP8_TOKENS),
    "FP8_BLOCK": GroupScheme(Numbers(type="float", strategy="block", block_structure=(128, 128)), _FP8_GROUPS),
    "NVFP4": GroupScheme(_NVFP4, _NVFP4.model_copy(update={"dynamic": "local"})),
    "NVFP4A16": GroupScheme(_NVFP4),
    "MXFP4": GroupScheme(_mx(4), _mx(4, dynamic=True)),
    "MXFP4A16": GroupScheme(_mx(4)),
    "MXFP4XFP8": GroupScheme(_mx(4), _FP8_GROUPS),
    "MXFP6A8": GroupScheme(_mx(6), _mx(8, dynamic=True)),
    "MXFP6A16": GroupScheme(_mx(6)),
    "MXFP8": GroupScheme(_mx(8), _mx(8, dynamic=True)),
    "MXFP8A16": GroupScheme(_mx(8)),
}
