"""The main paths give on a second device what they give on the CPU. It is a real GPU too, where there is one."""

import copy
from contextlib import nullcontext

import pytest
import torch

import quant
from tests import zoo
from tests.imitated_gpu import imitated_gpu
from tests.pipeline.formats import FORMATS, language_model, options_for, windows
from tests.sources.support import with_tokenizer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPTQ = {"skip": [], "weights": {"bits": 4, "rounding": "gptq"}, "activations": {"observer": "mse"}}


@pytest.fixture(params=["imitated", pytest.param("real", marks=needs_cuda)])
def on_gpu(request):
    """Calls a function with the device at hand."""

    def call(function):
        with imitated_gpu() if request.param == "imitated" else nullcontext() as gpu:
            result = function()
        assert gpu is None or gpu.products
        return result

    return call


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: there.numpy(),
        lambda there: there.normal_(generator=torch.Generator()),
        lambda there: torch.ones(2)[there.long()],
    ],
)
def test_the_imitation_refuses_what_cuda_refuses(mistake):
    with imitated_gpu(), pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        mistake(torch.ones(2).to("cuda")[:2] * 1)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_written_and_checked(on_gpu, tmp_path, format):
    model, batches = language_model(), windows()
    options = options_for(format, model, tmp_path)
    expected = quant.quantize(model, batches, **options).evaluation.damage
    found = on_gpu(lambda: quant.quantize(model, batches, **options, device="cuda")).evaluation.damage
    assert found == pytest.approx(expected, rel=0.2)
    assert model.device.type == "cpu"


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_that_the_user_keeps_on_the_device(on_gpu, tmp_path, format):
    model, batches = language_model(), windows()
    options = options_for(format, model, tmp_path)
    expected = quant.quantize(model, batches, **options).evaluation.damage
    found = on_gpu(lambda: quant.quantize(copy.deepcopy(model).to("cuda"), batches, **options)).evaluation.damage
    assert found == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("make", [zoo.residual, zoo.mixtral])
def test_tuning(on_gpu, make):
    model, example = make()
    batches = [zoo.tokens(8, 2) if isinstance(example, dict) else torch.randn(4, 3, 8, 8) for _ in range(9)]
    expected = quant.tune(model, batches, weight_bits=5, cache=False).measured.tuned.damage
    found = on_gpu(lambda: quant.tune(model, batches, weight_bits=5, cache=False, device="cuda")).measured.tuned.damage
    assert found == pytest.approx(expected, rel=0.3)


def test_a_model_on_disk_writes_its_own_text(on_gpu, tmp_path):
    with_tokenizer(tmp_path / "model", zoo.llama)
    options = {"samples": 4, "length": 8, "cache": False, "device": "cuda"}
    outcome = on_gpu(lambda: quant.quantize(str(tmp_path / "model"), None, tmp_path / "out", GPTQ, **options))
    assert outcome.evaluation.verdict == "kept"


def test_the_steps_one_by_one(on_gpu, tmp_path):
    model, batches = zoo.residual()[0], list(torch.randn(4, 8, 3, 8, 8))
    plan = quant.make_plan(model, batches[0], GPTQ)

    def damage(device):
        prepared = quant.prepare(model, plan, batches[0]).to(device)
        quant.calibrate(prepared, batches[:2])
        quant.save(prepared, tmp_path / device)
        loaded = quant.load(tmp_path / device, copy.deepcopy(model).to(device), batches[0])
        return quant.evaluate(model, loaded, batches[2:]).damage

    assert on_gpu(lambda: damage("cuda")) == pytest.approx(damage("cpu"), rel=0.2)


@needs_cuda
def test_data_parallel_gives_what_one_device_gives():
    model, x = zoo.residual()[0], torch.randn(8, 3, 8, 8)
    prepared = quant.prepare(model, quant.make_plan(model, x, GPTQ), x).cuda()
    quant.calibrate(prepared, [x])
    torch.testing.assert_close(torch.nn.DataParallel(prepared)(x.cuda()), prepared(x.cuda()), rtol=0.01, atol=0.01)
