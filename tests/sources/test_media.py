import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from tests import zoo


def tone(seconds, rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wav2vec2")
    zoo.language("Wav2Vec2ForCTC", conv_dim=(8,) * 7)[0].save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    return load_model(str(folder))


def test_sounds_come_in_one_channel_at_the_models_rate(wav2vec2, tmp_path):
    soundfile.write(tmp_path / "a.WAV", tone(1, 16_000), 16_000)
    soundfile.write(tmp_path / "b.flac", np.stack([1.5 * tone(1, 44_100), 0.5 * tone(1, 44_100)], 1), 44_100)
    soundfile.write(tmp_path / "click.wav", tone(0.01, 8000), 8000)
    (tmp_path / "broken.mp3").write_text("no sound")
    said = []
    batches = read_batches(tmp_path, wav2vec2, 8, tell=said.append)
    assert len(batches) == 2 and "Passed over 2 of the files" in said[0]
    for batch in batches:
        np.testing.assert_allclose(batch["input_values"][0, 100:-100], tone(1, 16_000)[100:-100], atol=2e-3)


def test_a_long_recording_gives_several_samples(wav2vec2, tmp_path):
    soundfile.write(tmp_path / "talk.wav", tone(70, 1000), 1000)
    assert [batch["input_values"].shape[1] / 16_000 for batch in read_batches(tmp_path, wav2vec2, 8)] == [30, 30, 10]


def test_a_speech_decoder_is_fed_its_own_transcript(tmp_path):
    sizes = {"d_model": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_target_positions": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3, "vocab_size": 50}
    config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=1, init_std=1.0, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.begin_suppress_tokens = None
    model.save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor().save_pretrained(tmp_path)
    soundfile.write(tmp_path / "a.wav", tone(1, 8000), 8000)
    source = load_model(str(tmp_path), lazy=True)
    [batch] = read_batches(tmp_path, source, 1)
    fed = batch["decoder_input_ids"][0]
    assert fed[0] == 3 and len(fed) > 2
    assert model.eval()(**batch).logits[0, :-1].argmax(1).equal(fed[1:])


def test_the_wrong_kind_of_folder_is_refused(wav2vec2, tmp_path):
    with pytest.raises(QuantplanError, match="no sound files"):
        read_batches(tmp_path, wav2vec2, 1)
    soundfile.write(tmp_path / "a.wav", tone(1, 8000), 8000)
    with pytest.raises(QuantplanError, match="no feature extractor for the sounds"):
        read_batches(tmp_path, load_model("tests.zoo:residual"), 1)


@pytest.mark.parametrize("library", ["transformers", "detection", "segmentation"])
def test_input_sets_the_size_of_images(library, tmp_path):
    Image.new("RGB", (40, 30), "white").save(tmp_path / "white.png")
    name, white = {
        "transformers": (str(tmp_path), (1 - 0.2) / 0.1),
        "detection": ("torchvision:ssdlite320_mobilenet_v3_large", 1.0),
        "segmentation": ("torchvision:lraspp_mobilenet_v3_large", (1 - 0.485) / 0.229),
    }[library]
    transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(image_mean=0.2, image_std=0.1).save_pretrained(tmp_path)
    [(image,)] = read_batches(tmp_path, load_model(name, inputs=["1x3x48x64"]), 1)
    torch.testing.assert_close(image[0, 0], torch.full((48, 64), white))
