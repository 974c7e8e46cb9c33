import onnx
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from quant.writers.onnx.check import export_float
from quant.writers.onnx.session import Session
from tests import zoo
from tests.marks import needs_sound_exporter

pytestmark = needs_sound_exporter


def every_way(self, query, key, value, mask):
    return [
        attention(query, key, value),
        attention(query[:, 0], key[:, 0], value[:, 0], scale=0.7),
        attention(query, key, value, is_causal=True),
        attention(query, key, value, mask[:, None]),
        attention(query, key, value, mask[:, None].float().log()),
        attention(query, key[:, :2], value[:, :2], enable_gqa=True),
    ]


def operands(batch):
    mask = torch.rand(batch, 3, 5) < 0.5
    mask[..., 2] = True
    return torch.randn(batch, 6, 3, 8), torch.randn(batch, 6, 5, 8), torch.randn(batch, 6, 5, 4), mask


def test_attention_gives_torchs_result_and_the_runtime_copies_no_keys(tmp_path):
    export_float(zoo.Lambda(every_way), operands(2), tmp_path / "model.onnx")
    session = Session(tmp_path / "model.onnx", optimized_model_filepath=str(tmp_path / "optimized.onnx"))
    *tensors, mask = operands(3)
    torch.testing.assert_close(session(*tensors, mask), every_way(None, *tensors, mask))
    assert all(result.isfinite().all() for result in session(*tensors, torch.zeros_like(mask)))
    operators = {node.op_type for node in onnx.load(tmp_path / "optimized.onnx", load_external_data=False).graph.node}
    assert "Transpose" not in operators
