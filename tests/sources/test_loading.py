import json

import pytest
import torch
from safetensors.torch import save_file

from quant import QuantplanError
from quant.execution.weight_store import reader_of
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from tests import zoo
from tests.sources.support import rewrite, save_gpt_oss

UP = "model.layers.0.mlp.up_proj"  # 64 by 32


def coded(weight, dtype, block):
    """Codes, and scales for blocks of this many rows and columns."""
    top = 127 if dtype == torch.int8 else 448
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
    scales = weight.abs().max() / top * (1 + torch.rand(rows[-1] + 1, columns[-1] + 1))
    codes = weight / scales[rows][:, columns]
    return (codes.round() if dtype == torch.int8 else codes).to(dtype), scales


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "block", "suffix", "settings"),
    [
        (torch.float8_e4m3fn, (64, 32), "_scale", {"quant_method": "modelopt"}),
        (torch.float8_e4m3fn, (40, 24), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [40, 24]}),
        (torch.int8, (1, 32), "_scale", None),
        (torch.int8, (1, 8), "_scale", None),
    ],
)
def test_codes_are_decoded_with_their_scales(dtype, block, suffix, settings, lazy, tmp_path):
    model, _ = zoo.llama()
    model.save_pretrained(tmp_path)
    weight = model.get_parameter(f"{UP}.weight").detach()
    tensors = dict(zip((f"{UP}.weight", f"{UP}.weight{suffix}"), coded(weight, dtype, block), strict=True))
    rewrite(tmp_path, lambda state: state | tensors, **({"quantization_config": settings} if settings else {}))
    source = load_model(str(tmp_path), lazy=lazy)
    loaded = (source.read if lazy else source.model.get_parameter)(f"{UP}.weight")
    assert (loaded - weight).norm() < 0.04 * weight.norm()
    [warning] = source.warnings
    assert "already quantized" in warning and not hasattr(source.model.config, "quantization_config")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": torch.ones(64, 32).to(torch.float8_e4m3fn)},
        {"weight": torch.ones(64, 32).char(), "weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)},
        {"weight": torch.ones(64, 32).char(), "weight_scale": torch.ones(7, 3)},
        {"weight": torch.ones(1024, 1).byte(), "weight.absmax": torch.ones(32)},
        {"qweight": torch.ones(4, 64).int(), "scales": torch.ones(1, 64)},
        {"codes": torch.ones(64, 16).byte()},
    ],
)
def test_other_codes_are_refused_though_the_config_is_silent(tensors, lazy, tmp_path):
    zoo.llama()[0].save_pretrained(tmp_path)
    added = {f"{UP}.{name}": tensor for name, tensor in tensors.items()}
    rewrite(tmp_path, lambda state: {name: each for name, each in state.items() if UP not in name} | added)
    with pytest.raises(QuantplanError, match=r"already quantized.*up_proj"):
        load_model(str(tmp_path), lazy=lazy)


@pytest.mark.parametrize("lazy", [False, True])
def test_experts_in_mxfp4_are_decoded_as_transformers_does_it(lazy, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = save_gpt_oss(tmp_path)
    source, name = load_model(str(tmp_path), lazy=lazy), "model.layers.1.mlp.experts.gate_up_proj"
    assert source.model.get_parameter(name).is_meta == lazy
    expected = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    assert reader_of(source.model, source.read)(name).equal(expected.float())


@pytest.mark.parametrize("lazy", [False, True])
def test_unused_and_missing_tensors_are_named(lazy, tmp_path):
    zoo.language("Wav2Vec2ForCTC", conv_dim=(8,) * 7)[0].save_pretrained(tmp_path)

    def load_without(word):
        rewrite(tmp_path, lambda state: {k: t for k, t in state.items() if word not in k} | {"extra.w": torch.ones(1)})
        return load_model(str(tmp_path), lazy=lazy)

    source = load_without("masked_spec_embed")
    assert source.weights == "trained" and "masked_spec_embed" in source.notes[0] and "extra.w" in source.warnings[0]
    source = load_without("lm_head.weight")
    assert source.weights == "random" and "lack lm_head.weight," in source.warnings[1]


@pytest.mark.parametrize("named_by", ["", "model.safetensors.index.json", "model-00002-of-*"])
def test_a_sharded_checkpoint_with_experts_saved_one_by_one(named_by, tmp_path):
    torch.manual_seed(1)
    model, _ = zoo.mixtral()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    source = load_model("tests.zoo:mixtral", checkpoint=next(tmp_path.glob(named_by)) if named_by else tmp_path)
    torch.testing.assert_close(source.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_codes_is_not_read_as_floats(tmp_path):
    state, path = zoo.residual()[0].state_dict(), tmp_path / "weights.safetensors"
    codes, scales = coded(state["head.weight"], torch.int8, (1, 16))
    save_file(state | {"head.weight": codes}, path)
    with pytest.raises(QuantplanError, match="already quantized"):
        load_model("tests.zoo:residual", checkpoint=path)
    save_file(state | {"head.weight": codes, "head.weight_scale": scales}, path)
    assert load_model("tests.zoo:residual", checkpoint=path).model.head.weight.equal(codes * scales)


def test_a_tokenizers_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    zoo.llama()[0].save_pretrained(tmp_path)
    (tmp_path / "letters.py").write_text(
        "from transformers import PreTrainedTokenizer\n"
        "class Letters(PreTrainedTokenizer):\n"
        "    vocab_size = 100\n"
        "    def get_vocab(self): return {chr(code): code for code in range(100)}\n"
        "    def _tokenize(self, text): return list(text)\n"
        "    def _convert_token_to_id(self, token): return ord(token)\n"
    )
    settings = {"tokenizer_class": "Letters", "auto_map": {"AutoTokenizer": ["letters.Letters", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "text.txt").write_text("AB")
    with pytest.raises(QuantplanError, match="--trust-remote-code"):
        read_batches(tmp_path / "text.txt", load_model(str(tmp_path)), 1)
    [batch] = read_batches(tmp_path / "text.txt", load_model(str(tmp_path), trust_remote_code=True), 1)
    assert batch["input_ids"].tolist() == [[65, 66]]
