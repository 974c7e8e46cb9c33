import gguf
import numpy as np
import pytest
import torch

from quant.formats.catalogue import GGML_FORMATS
from quant.formats.ggml.types import LEVELS, mxfp4_blocks
from quant.formats.layout import Layout
from quant.formats.number_format import format_of
from quant.formats.tensor import QuantizedTensor, round_to_nearest
from quant.plans.specs import WeightSpec

LAYOUT = Layout((16, 512), (1,))


@pytest.fixture
def weight():
    return torch.randn(LAYOUT.shape) * torch.randn(LAYOUT.shape).mul(0.3).exp() * 0.05


@pytest.fixture
def awkward(weight):
    weight[0], weight[1], weight[2, :32], weight[3, 7] = 0, 0.25, 0, 40
    weight[4], weight[5], weight[6], weight[7] = (
        weight[4].abs() + 1,
        -weight[5].abs(),
        weight[6] * 1e-9,
        weight[7] * 1e4,
    )
    return weight


def decoded(blocks, name):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name.upper()]))


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_the_gguf_package_decodes_our_bytes_to_our_values(awkward, name):
    spec = WeightSpec(format=name)
    tensor = round_to_nearest(awkward, spec, LAYOUT)
    (blocks,) = tensor.pack().values()
    assert blocks.nbytes == spec.stored_bytes(awkward.numel(), len(awkward))
    assert torch.equal(decoded(blocks, name), tensor.dequantize())
    assert torch.equal(QuantizedTensor.unpack(spec, LAYOUT, tensor.pack()).dequantize(), tensor.dequantize())


def test_the_gguf_package_decodes_mxfp4(awkward):
    tensor = round_to_nearest(awkward, WeightSpec(format="mxfp4"), LAYOUT)
    assert torch.equal(decoded(mxfp4_blocks(tensor.codes, tensor.scales), "mxfp4"), tensor.dequantize())


@pytest.mark.parametrize("name", GGML_FORMATS)
@pytest.mark.parametrize("importance", [torch.zeros(1, 512), torch.eye(512)[:1] * 1e30], ids=["silent", "one column"])
def test_awkward_rows_stay_close(awkward, name, importance):
    spec = WeightSpec(format=name)
    rounded = round_to_nearest(awkward, spec, LAYOUT, format_of(spec).fit(awkward, importance)).dequantize()
    # A codebook without a zero cannot give one weight that is far above its neighbours.
    share = 1 if spec.is_lattice else 2 ** (1.3 - spec.bits) * 1.5
    assert ((rounded - awkward).norm(dim=1) <= share * awkward.norm(dim=1) + 1e-6).all()


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_the_search_beats_the_reference_encoder(weight, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    ours = round_to_nearest(weight, WeightSpec(format=name), LAYOUT).dequantize()
    assert (ours - weight).square().sum() < 0.92 * np.square(theirs - weight.numpy()).sum()


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_importance_lowers_the_error_that_it_weighs(weight, name):
    spec, importance = WeightSpec(format=name), torch.randn(1, 512).mul(1.5).exp()
    number_format = format_of(spec)
    spread = number_format.grid(number_format.fit(weight, importance)).spread(spec.group_size, 512)
    weighed = spread.values(number_format.nearest_by(spread.steps(weight), importance))
    plain = round_to_nearest(weight, spec, LAYOUT).dequantize()
    assert ((weighed - weight).square() * importance).sum() < 0.9 * ((plain - weight).square() * importance).sum()


def test_a_number_goes_to_the_nearest_level():
    steps, levels = torch.linspace(-150, 150, 4001) + 1e-3, torch.tensor(LEVELS).float()
    nearest = levels[(steps[:, None] - levels).abs().argmin(1)]
    assert torch.equal(format_of(WeightSpec(format="iq4_nl")).nearest(steps), nearest)


@pytest.mark.parametrize("name", ["iq2_s", "iq3_s", "iq1_s", "iq1_m"])
def test_weights_go_to_the_nearest_point_that_the_type_can_store(name):
    """Against every point of the `gguf` package's grid, under every choice of signs or shift."""
    number_format, decoder = format_of(WeightSpec(format=name)), getattr(gguf.quants, name.upper())
    decoder.init_grid()
    points = torch.from_numpy(decoder.grid[0, 0])
    if name == "iq1_m":
        points = torch.cat([8 * points + 1, 8 * points - 1])
    elif name != "iq1_s":
        points = (points[:, None] * torch.cartesian_prod(*[torch.tensor([1.0, -1])] * points.shape[1])).flatten(0, 1)
    steps, importance = torch.randn(8, points.shape[1]) * points.std(), torch.rand(1, points.shape[1])
    best = ((steps[:, None] - points).square() * importance).sum(2).argmin(1)
    assert number_format.nearest_by(steps, importance).equal(points[best])
