"""The same rows read the same, however they are kept, and only a sample of a large file is held."""

import bz2
import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant import QuantplanError, files
from quant.sources.data import rows as row_files
from quant.sources.data.reading import read_batches
from quant.sources.data.rows import rows_of
from tests import zoo
from tests.sources.support import sentences, with_tokenizer

TEXTS = ["the cat sat down", "the dog ran off", "the café cat ran", "the dog sat , down"]
ROWS = [{"id": index, "remark": text} for index, text in enumerate(TEXTS)]
LINES = "\n".join(map(json.dumps, ROWS)).encode()
TABLE = pyarrow.Table.from_pylist(ROWS)
OTHER = datasets.Dataset.from_dict({"remark": ["the the the"] * 40})


def text(content):
    return lambda path: path.write_text(content)


def folder_of(contents):
    def write(folder):
        for name, write_file in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(folder / name)

    return write


def parquet(table, **options):
    return lambda path: pyarrow.parquet.write_table(table, path, **options)


FORMS = {
    "array.json": text(json.dumps(ROWS, indent=2)),
    "one line.json": text(json.dumps(ROWS)),
    "strings.json": text(json.dumps(TEXTS)),
    "lines.json": lambda path: path.write_bytes(LINES),
    "array.jsonl": text(json.dumps(ROWS, indent=1)),
    "indented.jsonl": text("\n".join(json.dumps(row, indent=2) for row in ROWS)),
    "wrapped.json": text(json.dumps({"version": "1", "data": ROWS})),
    "columns.json": text(json.dumps(TABLE.to_pydict())),
    "pandas.json": lambda path: TABLE.to_pandas().to_json(path),
    "pandas by id.json": lambda path: TABLE.to_pandas().to_json(path, orient="index"),
    "pandas split.json": lambda path: TABLE.to_pandas().to_json(path, orient="split"),
    "lines.JSONL.GZ": lambda path: path.write_bytes(gzip.compress(LINES[:30]) + gzip.compress(LINES[30:])),
    "c4.json.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "lines.ndjson.bz2": lambda path: path.write_bytes(bz2.compress(LINES)),
    "lines.jsonl.zst": lambda path: path.write_bytes(pyarrow.compress(LINES, "zstd", asbytes=True)),
    "rows.csv.gz": lambda path: TABLE.to_pandas().to_csv(path),
    "rows.parquet": parquet(TABLE),
    "groups.parquet": parquet(TABLE.append_column("at", pyarrow.array([1] * 4, "timestamp[ns]")), row_group_size=3),
    "rows.feather": lambda path: pyarrow.feather.write_feather(TABLE, path),
    "saved": lambda path: datasets.Dataset(TABLE).save_to_disk(path, num_shards=2),
    "splits": lambda path: datasets.DatasetDict(test=OTHER, train=datasets.Dataset(TABLE)).save_to_disk(path),
    "cloned": folder_of(
        {
            "README.md": text("the " * 9000),
            "data/train-00000-of-00002.parquet": parquet(TABLE[:2]),
            "data/train-00001-of-00002.parquet": parquet(TABLE[2:]),
            "data/test-00000-of-00001.parquet": OTHER.to_parquet,
        }
    ),
    "notes": folder_of(
        {"a/1.txt": text(TEXTS[0]), "b/my train trip.TXT": text(TEXTS[1]), "c/z.md": text("\n".join(TEXTS[2:]))}
    ),
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("bert"), zoo.bert)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_one(name, encoder, tmp_path):
    FORMS[name](tmp_path / name)
    assert sentences(read_batches(tmp_path / name, encoder, 64)) == TEXTS


def test_short_files_are_joined_for_a_language_model(tmp_path):
    source = with_tokenizer(tmp_path / "model", zoo.llama)
    FORMS["notes"](tmp_path / "notes")
    assert (
        " ".join(sentences(read_batches(tmp_path / "notes", source, 4, length=8))).split()
        == " ".join(TEXTS).split()[:16]
    )


def test_a_tokenized_data_set_is_taken_as_it_is(encoder, tmp_path):
    parquet(pyarrow.table({"input_ids": [[1, 2, 0]], "attention_mask": [[1, 1, 0]], "labels": [[1, 2, 0]]}))(
        tmp_path / "a.parquet"
    )
    [batch] = read_batches(tmp_path / "a.parquet", encoder, 1)
    assert {name: each.tolist() for name, each in batch.items()} == {
        "input_ids": [[1, 2, 0]],
        "attention_mask": [[1, 1, 0]],
    }


def as_csv(rows):
    out = io.StringIO()
    csv.writer(out).writerows([("id", "text"), *(row.values() for row in rows)])
    return out.getvalue()


WRITERS = {
    "csv": as_csv,
    "json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
}


@pytest.mark.parametrize("suffix", WRITERS)
@given(texts=st.lists(st.text('ab é"\n,[]\\😀', max_size=30), min_size=2, max_size=12), block=st.integers(12, 60))
def test_rows_do_not_depend_on_where_the_blocks_end(suffix, tmp_path_factory, texts, block):
    rows, path = [{"id": "7", "text": each} for each in texts], tmp_path_factory.getbasetemp() / f"blocks.{suffix}"
    path.write_bytes(WRITERS[suffix](rows).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_BYTES", block)
        assert [row.values for row in rows_of([path], 4, (), print)] == rows


def large(path, count=100_000):
    rows = [{"id": str(index), "text": "the cat sat, and sat " * 10} for index in range(count)]
    if path.suffix == ".parquet":
        parquet(pyarrow.Table.from_pylist(rows), row_group_size=1000)(path)
    else:
        path.write_text(WRITERS[path.suffix[1:]](rows))
    return path


@pytest.mark.parametrize("suffix", [*WRITERS, "parquet"])
def test_samples_span_a_large_file_that_is_never_held(suffix, tmp_path):
    path = large(tmp_path / f"large.{suffix}")
    tracemalloc.start()
    ids = [int(row.values["id"]) for row in rows_of([path], 8, (), print)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6 and len(ids) < 2000
    assert [sum(each // 25_000 == quarter for each in ids) for quarter in range(4)] == pytest.approx(
        [len(ids) / 4] * 4, abs=9
    )


@pytest.mark.parametrize("suffix", WRITERS)
def test_past_the_limit_only_the_start_is_read_and_that_is_said(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(row_files, "BUDGET", 2**20)
    path, said = large(tmp_path / f"large.{suffix}", 30_000), []
    with path.open("ab") as file:
        file.write(b"\xff")
    assert 4000 < int(rows_of([path], 8, (), said.append)[-1].values["id"]) < 15_000
    assert "samples come from its first 1 MiB" in said[0]


def test_a_fault_far_into_a_file_has_its_line(tmp_path):
    for name, end, message in (
        ("a.csv", b'1,"a"b\n', "9002: stray"),
        ("a.jsonl", b"\n{a}", "9001: not valid JSON"),
        ("b.csv", b"\xff", "9002: not valid UTF"),
    ):
        with large(tmp_path / name, 9000).open("ab") as file:
            file.write(end)
        with pytest.raises(QuantplanError, match=f"line {message}"):
            rows_of([tmp_path / name], 8, (), print)
