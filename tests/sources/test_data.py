import gzip
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import Source, load_model
from tests import zoo
from tests.sources.support import sentences, with_tokenizer

SENTENCES = ["the cat sat , down", '" the dog ran off', "the café cat ran"]


def own(example):
    return Source("mine", "user", nn.Identity(), example)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("bert"), zoo.bert)


def test_images_as_they_are_really_stored(tmp_path):
    (tmp_path / "b").mkdir()
    Image.new("L", (9, 5), 51).save(tmp_path / "1.PNG")
    Image.new("RGBA", (9, 5), (0, 0, 0, 0)).save(tmp_path / "2.png")
    Image.fromarray(np.full((4, 4), 102 * 257, np.uint16)).save(tmp_path / "3.png")
    sideways, exif = Image.new("RGB", (4, 4)), Image.Exif()
    sideways.paste("white", (0, 0, 2, 4))
    exif[0x0112] = 6  # shown turned clockwise, so the left half is on top
    sideways.save(tmp_path / "b" / "4.png", exif=exif)
    for stray in ("0.jpg", "._1.png", "notes.txt", "Thumbs.db"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)

    grey, clear, deep, turned = read_batches(tmp_path, own(torch.rand(1, 3, 4, 4)), 64)
    for image, value in ((grey, 0.2), (clear, 1.0), (deep, 0.4)):
        torch.testing.assert_close(image, torch.full((1, 3, 4, 4), value))
    assert turned[0, 0, :, 0].tolist() == [1, 1, 0, 0]


def test_samples_come_from_every_class_in_the_examples_layout(tmp_path):
    for shade in range(4):
        (tmp_path / str(shade)).mkdir()
        for index in range(3):
            Image.new("L", (6, 6), shade).save(tmp_path / str(shade) / f"{index}.png")
    batches = read_batches(tmp_path, own((torch.ones(2, 5, 7, 1, dtype=torch.uint8),)), 4)
    assert [(batch[0].shape, batch[0][:, 0, 0, 0].tolist()) for batch in batches] == [
        ((2, 5, 7, 1), [0, 1]),
        ((2, 5, 7, 1), [2, 3]),
    ]
    [[[image]]] = read_batches(tmp_path, own(([torch.rand(3, 8, 8)],)), 1)  # as detectors take them
    assert image.shape == (3, 8, 8)


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_images_go_through_the_models_own_preprocessing(library, tmp_path):
    Image.new("RGB", (40, 30), (255, 255, 255)).save(tmp_path / "white.png")
    name, wanted = {
        "timm": ("timm:test_vit", (1 - 0.5) / 0.5),
        "torchvision": ("torchvision:squeezenet1_1", (1 - 0.485) / 0.229),
        "transformers": (str(tmp_path), (1 - 0.2) / 0.1),
    }[library]
    if library == "transformers":
        from transformers import ViTImageProcessor

        zoo.language("ViTModel", image_size=32)[0].save_pretrained(tmp_path)
        ViTImageProcessor(size=32, image_mean=0.2, image_std=0.1).save_pretrained(tmp_path)
    source = load_model(name)
    [batch] = read_batches(tmp_path, source, 8)
    image, example = (each["pixel_values"] if library == "transformers" else each for each in (batch, source.example))
    assert (image.shape, float(image[0, 0].mean())) == (example.shape, pytest.approx(wanted, rel=1e-4))


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


TEXTS = {
    "lines.txt": "\n\n".join(SENTENCES),
    "header.tsv": "sentence\tlabel\n" + "".join(f"{each}\t1\n" for each in SENTENCES),
    "quoted.csv": "id,Remark,mood\n" + "".join(f"7,{quoted(each)},glad\n" for each in SENTENCES),
    "excel.csv": "sep=;\n;\nRemark;mood\n" + "".join(f"{quoted(each)};glad\n;\n" for each in SENTENCES),
    "units.csv": "Remark,time\n,s\n" + "".join(f"{quoted(each)},2.5\n" for each in SENTENCES),
    "one-column.csv": "text\n" + "\n".join(SENTENCES),
    "objects.jsonl": "\n\n".join(json.dumps({"id": "a-1", "remark": each}) for each in SENTENCES),
    "strings.jsonl": "\n".join(map(json.dumps, SENTENCES)),
    "chat.jsonl": "\n".join(json.dumps({"messages": [{"role": "user", "content": each}]}) for each in SENTENCES),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_it_is_really_stored(name, encoding, encoder, tmp_path):
    (tmp_path / name).write_bytes(TEXTS[name].replace("\n", "\n" if encoding == "utf-8" else "\r\n").encode(encoding))
    batches = read_batches(tmp_path / name, encoder, 64)
    assert sentences(batches) == SENTENCES
    assert list(batches[0]) == list(encoder.example)


def test_long_text_is_cut_to_the_positions_that_the_model_has(tmp_path):
    source = with_tokenizer(tmp_path, lambda: zoo.language("RobertaModel", max_position_embeddings=32))
    (tmp_path / "long.txt").write_text("word " * 100)
    [batch] = read_batches(tmp_path / "long.txt", source, 1)
    assert source.model(**batch).last_hidden_state.shape[1] == 30


def test_two_columns_of_sentences_are_a_pair(encoder, tmp_path):
    (tmp_path / "pairs.csv").write_text("premise,hypothesis,label\nthe cat sat,the dog ran off,1\n")
    assert sentences(read_batches(tmp_path / "pairs.csv", encoder, 1)) == ["the cat sat the dog ran off"]


@pytest.mark.parametrize(("lines", "windows"), [(1, [3]), (15, [16, 16]), (3000, [16] * 4)])
def test_running_text_comes_in_windows(lines, windows, tmp_path):
    source = with_tokenizer(tmp_path, lambda: zoo.gpt2(max_position_embeddings=16))
    (tmp_path / "story.txt").write_text("the cat sat\n" * lines)
    assert [batch["input_ids"].shape[1] for batch in read_batches(tmp_path / "story.txt", source, 4)] == windows


@pytest.mark.parametrize("name", ["inputs.npz", "inputs.safetensors"])
def test_arrays_by_name_with_the_examples_dtypes(name, encoder, tmp_path):
    arrays = {"labels": torch.zeros(6), "input_ids": torch.arange(24, dtype=torch.int32).reshape(6, 4)}
    np.savez(tmp_path / "inputs.npz", **arrays)
    save_file(arrays, tmp_path / "inputs.safetensors")
    batches = read_batches(tmp_path / name, encoder, 2)
    assert [batch["input_ids"].tolist() for batch in batches] == [[[0, 1, 2, 3]], [[12, 13, 14, 15]]]
    assert (batches[0]["input_ids"].dtype, batches[0]["attention_mask"].tolist()) == (torch.int64, [[1] * 4])


def test_an_endless_factory_with_labels(tmp_path):
    (tmp_path / "mine.py").write_text("import torch\ndef data():\n    while True: yield torch.ones(3, 2), 0")
    assert [batch.shape for batch in read_batches(f"{tmp_path}/mine.py:data", own(torch.ones(1, 2)), 6)] == [(3, 2)] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.xlsx", b"", "Cannot tell what"),
        ("data.parquet", b"version https://git-lfs", "not a parquet file.*git lfs"),
        ("data.arrow", b"", "Cannot read"),
        ("data.jsonl.gz", gzip.compress(b'{"text": "the cat"}\n' * 99, mtime=0)[:-20], "Truncated"),
        ("cut.json", b'[{"text": "the cat"},\n', "line 2: .*cut short"),
        ("deep.json", b"[" * 100_000, "nests too deeply"),
        ("empty.csv", b"\n\n", "no text"),
        ("numbers.csv", b"1,2\n3,4\n", "no text"),
        ("broken.jsonl", b'{"text": "the cat"}\n{"text": ', "line 2"),
        ("broken.npz", b"PK", "Cannot read"),
        ("broken.safetensors", b"\xff" * 16, "Cannot read"),
        ("pickled.npz", {"input_ids": np.array([{}])}, "plain arrays"),
        ("misnamed.npz", {"ids": np.ones((2, 3))}, "holds ids, but the model reads input_ids"),
        ("uneven.npz", {"input_ids": np.ones((2, 3)), "attention_mask": np.ones((1, 3))}, "unequal"),
        ("fractions.npz", {"input_ids": np.full((2, 3), 0.5)}, "fractions"),
        ("photo.png", None, "does not read images"),
        ("notes.md", None, "no text"),
    ],
)
def test_bad_data_is_refused(name, content, message, encoder, tmp_path):
    if isinstance(content, dict):
        np.savez(tmp_path / name, **content)
    else:
        (tmp_path / name).write_bytes(content or b"")
    with pytest.raises(QuantplanError, match=message):
        read_batches(tmp_path if content is None else tmp_path / name, encoder, 4)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    zoo.bert()[0].save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("the cat")
    with pytest.raises(QuantplanError, match="Cannot load the tokenizer"):
        read_batches(tmp_path / "text.txt", load_model(str(tmp_path)), 4)
