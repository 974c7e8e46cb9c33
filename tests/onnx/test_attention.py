import onnx
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

import quant
from quant.runtime.attention import open_attention
from quant.writers.onnx.files import export_float
from quant.writers.onnx.session import Session
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error


def every_way(attend, query, key, value, mask):
    return [
        attend(query, key, value),
        attend(query[:, 0], key[:, 0], value[:, 0], scale=0.7),
        attend(query, key, value, is_causal=True),
        attend(query, key, value, mask[:, None]),
        attend(query, key, value, mask[:, None].float().log()),
        attend(query, key, value, ~mask[:, None] * torch.finfo(torch.float32).min),
        attend(query, key[:, :2], value[:, :2], enable_gqa=True),
    ]


def operands(batch, rows=3, columns=5):
    """The first row of each mask may look at nothing."""
    mask = torch.rand(batch, rows, columns) < 0.5
    mask[..., 2], mask[:, 0] = True, False
    return torch.randn(batch, 6, rows, 8), torch.randn(batch, 6, columns, 8), torch.randn(batch, 6, columns, 4), mask


def opened(*args, **kwargs):
    return open_attention(lambda *pair: pair, lambda *pair: pair, *args, **kwargs)


def optimized(path):
    """A session, and the operators that the runtime really runs."""
    session = Session(path, optimized_model_filepath=str(result := path.with_name("optimized.onnx")))
    return session, {node.op_type for node in onnx.load(result, load_external_data=False).graph.node}


def test_opened_attention_gives_torchs_results():
    tensors = operands(2)
    torch.testing.assert_close(every_way(opened, *tensors), every_way(attention, *tensors))


def test_a_masked_row_has_torchs_gradients():
    *tensors, mask = operands(2)
    tensors = [each.requires_grad_() for each in tensors]
    ours, torchs = (attend(*tensors, mask[:, None]).square().sum() for attend in (opened, attention))
    torch.testing.assert_close(torch.autograd.grad(ours, tensors), torch.autograd.grad(torchs, tensors))


@needs_sound_exporter
def test_the_file_gives_torchs_results_at_any_size_and_copies_no_keys(tmp_path):
    model = zoo.Lambda(lambda _, *tensors: every_way(attention, *tensors))
    export_float(model, operands(2), tmp_path / "model.onnx")
    session, operators = optimized(tmp_path / "model.onnx")
    for tensors in (operands(3), operands(1)):
        torch.testing.assert_close(session(*tensors), model(*tensors))
    assert "Transpose" not in operators


@needs_sound_exporter
def test_a_masked_row_inside_torchs_attention_module(tmp_path):
    def forward(self, x, padding):
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    model = zoo.Lambda(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True)).eval()
    export_float(model, (torch.randn(2, 3, 8), torch.rand(2, 3) < 0.5), tmp_path / "model.onnx")
    x, padding = torch.randn(3, 6, 8), torch.arange(6) >= torch.tensor([[6], [0], [2]])
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x, padding), [model(x, padding)])


@needs_sound_exporter
def test_a_masked_row_is_zero_in_quantized_attention_and_in_its_file(tmp_path):
    def forward(self, x, mask):
        x = self.project(x)
        return attention(x, x, x, mask)

    model, example = zoo.Lambda(forward, project=nn.Linear(8, 8)).eval(), (torch.randn(2, 5, 8), operands(2, 5)[-1])
    prepared = calibrated(model, example, "int8-attention")
    quant.export_onnx(prepared, example, tmp_path / "model.onnx")
    for found in (prepared(*example), *Session(tmp_path / "model.onnx")(*example)):
        assert not found[:, 0].any()
        assert 0 < error(found.detach(), model(*example).detach()) < 0.03


@needs_sound_exporter
def test_the_file_drops_nothing_out(tmp_path):
    *tensors, _ = operands(2)
    export_float(zoo.Lambda(lambda _, *each: attention(*each, dropout_p=0.5)), tuple(tensors), tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(*tensors), [attention(*tensors)])
