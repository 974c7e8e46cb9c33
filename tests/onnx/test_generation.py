import pytest
import torch
import transformers

import quant
from analyzer.capture.inputs import read_example
from quant.outputs.declarations import MANIFEST
from quant.writers.onnx.decoding import Decoder
from quant.writers.onnx.files import export_float
from quant.writers.onnx.generation import NoCache, signatures_of
from quant.writers.onnx.session import Session
from quant.writers.onnx.settings import Settings
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error, run

pytestmark = needs_sound_exporter


def test_a_decoder_reads_its_cache_under_optimums_names(tmp_path):
    model, example = zoo.gpt2(num_hidden_layers=1)
    prepared, folder = calibrated(model, example, "onnx-transformer", [zoo.tokens(16, 4)]), tmp_path / "out"
    quant.export_onnx(prepared, example, folder, as_folder=True)
    assert {file.name for file in folder.iterdir()} == {"model.onnx", "config.json", "generation_config.json", MANIFEST}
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

    check = quant.evaluate(model, folder, [example])
    assert check.verdict == "kept" and "in float" not in check.rows()["integer kernels"]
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


def hybrid():
    return zoo.language("Lfm2ForCausalLM", num_key_value_heads=2, layer_types=["conv", "full_attention"])


def with_a_running_sum():
    """It raises nothing, and is wrong from the second step on."""
    model, example = zoo.gpt2(num_hidden_layers=1)
    model.transformer.wte.register_forward_hook(lambda module, args, result: result.cumsum(1))
    return model, example


@pytest.mark.parametrize("make", [hybrid, with_a_running_sum])
def test_a_state_that_is_not_keys_and_values_is_found(make):
    model, example = make()
    with pytest.raises(NoCache):
        signatures_of(model, read_example(example))


def test_such_a_model_is_written_without_a_cache_and_the_outcome_says_so(tmp_path):
    model, example = with_a_running_sum()
    outcome = quant.quantize(model, [zoo.tokens(16, 4)], tmp_path / "out", format="onnx", check=False)
    assert any("has no cache" in each and "read in two steps" in each for each in outcome.to_dict()["warnings"])
    assert error(Session(tmp_path / "out" / "model.onnx")(**example)[0], run(model, example)) < 0.05


def padded_sound(name, *shape):
    sound = {name: torch.randn(2, *shape), "attention_mask": torch.ones(2, shape[0]).long()}
    sound["attention_mask"][0, shape[0] // 3 :] = 0
    return sound, torch.randint(50, (2, 4))


def test_the_decoder_skips_padding_by_the_mask_that_its_encoder_makes(tmp_path):
    sizes = {
        f"{side}_num_{what}": 1 for side in ("encoder", "decoder") for what in ("hidden_layers", "attention_heads")
    }
    config = transformers.MoonshineConfig(vocab_size=50, hidden_size=16, intermediate_size=16, **sizes)
    model, (sound, tokens) = (
        transformers.MoonshineForConditionalGeneration(config).eval(),
        padded_sound("input_values", 8000),
    )
    example = {**sound, "decoder_input_ids": tokens}
    export_float(model, example, tmp_path / "out", Settings(as_folder=True))
    assert error(Decoder(tmp_path / "out")(**example)["logits"], run(model, example)) < 1e-4


def test_a_mask_over_sound_frames_reaches_the_decoder():
    sizes = {"vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "conv_channels": 8}
    model = transformers.Speech2TextForConditionalGeneration(transformers.Speech2TextConfig(**sizes)).eval()
    sound, tokens = padded_sound("input_features", 48, 80)
    first = signatures_of(model, read_example({**sound, "decoder_input_ids": tokens}))["decoder_model.onnx"]
    found = first.function(list(first.inputs.values()))["logits"]
    assert error(found.detach(), run(model, {**sound, "decoder_input_ids": first.inputs["input_ids"]})) < 1e-6


def test_the_cache_is_in_the_order_in_which_optimum_feeds_it():
    sizes = {"vocab_size": 100, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    later = signatures_of(model, read_example(zoo.tokens()))["decoder_with_past_model.onnx"]
    parts = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
    assert list(later.inputs)[2:] == [f"past_key_values.{layer}.{part}" for layer in (0, 1) for part in parts]
