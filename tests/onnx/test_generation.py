import pytest
import torch
import transformers

import quant
from quant.onnx.check import check_export, export_float
from quant.onnx.decoding import Decoder
from quant.onnx.session import Session
from quant.onnx.writer import Settings
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error, run

pytestmark = needs_sound_exporter


def test_a_decoder_reads_its_cache_under_optimums_names(tmp_path):
    model, example = zoo.gpt2(num_hidden_layers=1)
    prepared, folder = calibrated(model, example, "onnx-transformer", [zoo.tokens(16, 4)]), tmp_path / "out"
    folder.mkdir()
    (folder / "encoder_model.onnx").write_text("of an earlier model")
    quant.export_onnx(prepared, example, folder)
    assert {file.name for file in folder.iterdir()} == {"model.onnx", "config.json", "generation_config.json"}
    session = Session(folder / "model.onnx")
    assert list(session.shapes) == ["input_ids", "attention_mask", "past_key_values.0.key", "past_key_values.0.value"]
    assert session.outputs == ["logits", "present.0.key", "present.0.value"]

    decoder, ids = Decoder(folder), zoo.tokens(9, 2)["input_ids"]
    whole = decoder.start(input_ids=ids)
    stepped = torch.cat([decoder.start(input_ids=ids[:, :1]), *map(decoder.step, ids[:, 1:].split(1, 1))], 1)
    assert error(stepped, whole) < 0.002
    assert error(whole, run(model, {"input_ids": ids})) < 0.05
    padded = torch.nn.functional.pad(ids, (3, 0)), torch.nn.functional.pad(torch.ones_like(ids), (3, 0))
    assert error(decoder.start(input_ids=padded[0], attention_mask=padded[1])[:, 3:], whole) < 0.002

    check = check_export(folder, model, quant.make_plan(model, example, "onnx-transformer"), example, [example])
    assert (check.on_float_kernels, check.fidelity.verdict) == ([], "kept")
    assert "ms per generated token" in check.rows()["time"]


def test_an_encoder_runs_once_and_its_decoder_generates_as_the_model_does(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    example = {**zoo.tokens(6), "decoder_input_ids": torch.zeros(1, 1).long()}
    example["input_ids"] %= 50
    export_float(model, example, tmp_path / "out", Settings(as_folder=True))
    decoder = Decoder(tmp_path / "out")
    assert "encoder_hidden_states" not in decoder.later.shapes
    assert decoder.later.outputs == ["logits", "present.0.decoder.key", "present.0.decoder.value"]

    source = {"input_ids": torch.randint(50, (3, 9)), "attention_mask": torch.ones(3, 9).long()}
    source["attention_mask"][0, 5:] = 0
    tokens = torch.randint(50, (3, 7))
    stepped = [decoder.start(**source, decoder_input_ids=tokens[:, :1]), *map(decoder.step, tokens[:, 1:].split(1, 1))]
    assert error(torch.cat(stepped, 1), run(model, {**source, "decoder_input_ids": tokens})) < 1e-4


def test_a_model_with_a_cache_takes_no_other_outputs(tmp_path):
    model, example = zoo.gpt2(num_hidden_layers=1)
    with pytest.raises(quant.QuantplanError, match="write one file"):
        quant.export_onnx(
            calibrated(model, example, "w8a8"), example, tmp_path / "out", outputs=["logits"], as_folder=True
        )
    assert not list(tmp_path.iterdir())
