import pytest
import torch

import quant
from quant import QuantplanError
from quant.formats.layout import Layout
from quant.formats.number_format import format_of
from quant.formats.packing import pack_bits, unpack_bits
from quant.formats.tensor import QuantizedTensor, round_to_nearest
from quant.plans.specs import WeightSpec

LAYOUT = Layout((24, 128), (1,))
SETTINGS = [
    *({"bits": bits} for bits in range(2, 9)),
    {"bits": 3, "group_size": 48, "asymmetric": True},
    {"bits": 8, "asymmetric": True, "scale_type": "bfloat16"},
    {"bits": 4, "group_size": 32, "scale_type": "float16"},
    {"bits": 5, "granularity": "tensor", "asymmetric": True},
    {"format": "fp8", "group_size": 64},
    {"format": "fp8", "granularity": "block", "group_size": 16, "scale_type": "bfloat16"},
    {"format": "affine", "bits": 8, "group_size": 64, "scale_type": "bfloat16"},
    {"format": "affine", "bits": 3, "group_size": 32},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
]


@pytest.fixture
def weight():
    return (torch.randn(LAYOUT.shape) + 0.3) * torch.logspace(-2, 0, 24)[:, None]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_packing_takes_the_planned_bytes_and_loses_nothing(weight, setting):
    spec = WeightSpec(**setting)
    weight[3] = 0
    tensor = round_to_nearest(weight, spec, LAYOUT)
    packed = tensor.pack()
    assert sum(each.nbytes for each in packed.values()) == spec.stored_bytes(weight.numel(), len(weight))
    assert torch.equal(QuantizedTensor.unpack(spec, LAYOUT, packed).dequantize(), tensor.dequantize())
    assert not tensor.dequantize()[3].any()


@pytest.mark.parametrize("setting", [{"bits": 3}, {"bits": 3, "asymmetric": True}, *SETTINGS[-3:]], ids=str)
def test_a_search_lowers_the_error_that_it_weighs(weight, setting):
    spec, importance = WeightSpec(**setting), torch.rand(1, 128) ** 4
    plain, searched = (
        ((round_to_nearest(weight, spec, LAYOUT, scales).dequantize() - weight).square() * importance).sum()
        for scales in (None, format_of(spec).fit(weight, importance))
    )
    assert searched < 0.95 * plain


def test_the_stream_is_lowest_bit_first():
    assert pack_bits(torch.tensor([1, -1, 2], dtype=torch.int8), 3).tolist() == [0b10_111_001, 0]
    assert unpack_bits(torch.tensor([0b10_111_001, 0], dtype=torch.uint8), 3, 3, signed=True).tolist() == [1, -1, 2]


def test_mxfp4_is_what_torchao_makes(weight):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    theirs = mx.MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32)
    ours = round_to_nearest(weight, WeightSpec(format="mxfp4"), LAYOUT)
    assert torch.equal(ours.dequantize(), theirs.dequantize(torch.float32))
    assert torch.equal(ours.pack()["codes"], theirs.qdata.view(torch.uint8).flatten())


@pytest.mark.parametrize("setting", [{"format": "nvfp4"}, {"bits": 4, "group_size": 32, "asymmetric": True}], ids=str)
def test_it_is_what_compressed_tensors_makes(weight, setting):
    theirs = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    spec, divisor = WeightSpec(**setting), None
    arguments = theirs.QuantizationArgs(num_bits=4, group_size=32, symmetric=False)
    if spec.format == "nvfp4":
        arguments = theirs.preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
        divisor = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(1, (-1, spec.group_size))
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments, divisor)
    expected = theirs.fake_quantize(weight, scale, zero, arguments, global_scale=divisor)
    assert torch.equal(round_to_nearest(weight, spec, LAYOUT).dequantize(), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"format": "nvfp8"}, "Did you mean 'nvfp4'"),
        ({"format": "mxfp4", "bits": 8}, "mxfp4 has 4 bits"),
        ({"format": "mxfp4", "group_size": 64}, "groups and scales of its own"),
        ({"format": "fp8", "asymmetric": True}, "no zero point"),
        ({"granularity": "block"}, "only fp8 has scales per block"),
    ],
)
def test_settings_that_a_format_lacks_are_refused(weights, message):
    with pytest.raises(QuantplanError, match=message):
        quant.load_recipe({"weights": weights})


def test_a_width_that_holds_no_whole_blocks_gets_int8():
    model = torch.nn.Sequential(torch.nn.Linear(64, 40), torch.nn.Linear(40, 8))
    plan = quant.make_plan(model, torch.ones(1, 64), {"skip": [], "weights": {"format": "mxfp4"}})
    assert [str(layer.weight) for layer in plan.layers.values()] == ["mxfp4", "int8 / channel"]
    assert "mxfp4 block size 32 does not divide width 40" in plan.warnings[0]
