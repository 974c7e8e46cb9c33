"""Deep images keep their range, and the user can see and set what becomes of a pixel."""

import io
import struct
import zlib

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import Source, load_model

SHADES = np.random.default_rng(0).random((3, 4, 4), np.float32) * np.array([1, 0.5, 0.05], np.float32)[:, None, None]


def own(example):
    return Source("mine", "user", nn.Identity(), example)


def read(folder, example, **options):
    return torch.cat(read_batches(folder, own(example), 8, **options)).numpy()


@pytest.mark.parametrize(
    ("peak", "kind", "suffix"),
    [
        (4095, "uint16", "tif"),
        (4095, "uint16", "png"),
        (1023, ">u2", "tif"),
        (65535, "uint16", "png"),
        (1, "float32", "tif"),
        (255, "float32", "tif"),
        (16383, "int32", "tif"),
    ],
)
def test_all_images_share_the_range_that_they_use(peak, kind, suffix, tmp_path):
    for index, shades in enumerate(SHADES):
        Image.fromarray((shades * peak).astype(kind)).save(tmp_path / f"{index}.{suffix}")
    said = []
    np.testing.assert_allclose(read(tmp_path, torch.rand(1, 1, 4, 4), tell=said.append)[:, 0], SHADES, atol=1e-3)
    assert f"white as {peak}." in said[0]


@pytest.mark.parametrize(
    ("peak", "stray", "kind"), [(1, 1.02, "float32"), (4095, 65535, "uint16"), (1, -9999, "float32")]
)
def test_a_stray_pixel_does_not_set_the_range(peak, stray, kind, tmp_path):
    values = (np.tile(SHADES[0], (16, 16)) * peak).astype(kind)
    values[0, 0] = stray
    Image.fromarray(values).save(tmp_path / "a.tif")
    np.testing.assert_allclose(read(tmp_path, torch.rand(1, 1, 64, 64))[0, 0, 4:8, 4:8], SHADES[0], atol=1e-3)


def test_images_that_come_out_of_one_shade_are_warned_of(tmp_path):
    values = np.tile(SHADES[0], (4, 4))
    values[0] = -9999
    Image.fromarray(values).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match="nearly of one shade"):
        read(tmp_path, torch.rand(1, 1, 4, 4))


def test_an_example_of_raw_values_gets_them_as_they_are(tmp_path):
    values = (SHADES[0] * 3000 - 1000).astype("int32")
    Image.fromarray(values).save(tmp_path / "scan.tif")
    np.testing.assert_allclose(read(tmp_path, 1000 * torch.ones(1, 1, 4, 4))[0, 0], values, atol=0.01)


def test_12_bits_of_colour_in_16(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    lines = b"".join(b"\0" + line.tobytes() for line in (SHADES.transpose(1, 2, 0) * 4095).astype(">u2"))
    parts = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0)), chunk(b"IDAT", zlib.compress(lines))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts) + chunk(b"IEND", b""))
    np.testing.assert_allclose(read(tmp_path, torch.rand(1, 3, 4, 4))[0], SHADES, atol=1e-3)


@pytest.mark.parametrize(
    ("normalize", "red"),
    [
        (None, (0.2 - 0.485) / 0.229),
        ("0..1", 0.2),
        ("-1..1", -0.6),
        ("0..255", 51),
        ("0.1,0,0/0.5,1,1", 0.2),
        ("0.5/0.1", -3),
    ],
)
def test_a_guess_is_said_and_an_option_replaces_it(normalize, red, tmp_path):
    Image.new("RGB", (4, 4), (51, 0, 0)).save(tmp_path / "a.png")
    said = []
    assert read(tmp_path, torch.randn(1, 3, 4, 4), normalize=normalize, tell=said.append)[0, 0] == pytest.approx(
        red, abs=1e-4
    )
    assert ["imagenet was guessed" in each for each in said] == [True] * (normalize is None)


@pytest.mark.parametrize("library", ["transformers", "torchvision"])
def test_the_option_also_replaces_a_models_own(library, tmp_path):
    Image.new("RGB", (4, 4), (51, 0, 0)).save(tmp_path / "a.png")
    transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path)
    transformers.EfficientNetImageProcessor().save_pretrained(tmp_path)
    source = load_model(str(tmp_path) if library == "transformers" else "torchvision:squeezenet1_1")
    [batch] = read_batches(tmp_path, source, 1, normalize="0..255")
    assert float((batch["pixel_values"] if library == "transformers" else batch)[0, 0].mean()) == pytest.approx(
        51, abs=0.01
    )


@pytest.mark.parametrize("text", ["standard", "1..1", "0.5/0", "123,117,104/58,57,57", "0.5,0.5/1,1"])
def test_a_normalisation_that_makes_no_sense_is_refused(text, cli):
    assert "Cannot read --normalize" in cli("quantize", "absent", "--data", ".", "--normalize", text, "-o", "out").err


def test_images_in_a_table(tmp_path):
    Image.new("L", (4, 4), 51).save(stored := io.BytesIO(), "png")
    rows = [{"label": {"bytes": b"a mask"}, "img": {"bytes": stored.getvalue(), "path": None}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    assert read(tmp_path, torch.rand(1, 3, 4, 4)) == pytest.approx(0.2)
    with pytest.raises(QuantplanError, match="no column 'image'"):
        read(tmp_path, torch.rand(1, 3, 4, 4), columns=["image"])
