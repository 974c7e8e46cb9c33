import csv
import io
import json
from pathlib import Path

import pytest
import torch

from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.data.records import records_of
from quant.sources.data.rows import rows_of
from quant.sources.data.samples import spread
from tests import zoo
from tests.sources.support import sentences, with_tokenizer

REVIEWS = [f"Well, film number {index} was long, slow and dull" for index in range(12)]
UNSPACED = ["这部电影非常好看", "とても面白い映画でした", "หนังเรื่องนี้สนุกมาก", "不好看"] * 3
TEMPLATE = "<s> {% for turn in messages %}{{ turn.role }} {{ turn.content }} {% endfor %}"


def table(header, texts, make_row, **options):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **options).writerows([header, *map(make_row, range(len(texts)), texts)])
    return out.getvalue()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_with_columns(text, columns=(), name="rows.csv", count=1000, tell=lambda _: None):
    Path(name).write_text(text)
    records, names = records_of(rows_of([Path(name)], count, columns, tell), columns)
    return [tuple(record.texts.values()) for record in spread(records, count)], names


def read(*arguments, **options):
    return read_with_columns(*arguments, **options)[0]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return with_tokenizer(
        folder, lambda: zoo.llama(max_position_embeddings=300), starts_with_bos=True, chat_template=TEMPLATE
    )


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "texts",
    [
        REVIEWS,
        [f"{each}.\nMore, on it;\nthe end" for each in REVIEWS * 20],
        [*REVIEWS, "word, " * 30_000 + "end"],
        UNSPACED,
    ],
    ids=["commas", "several lines", "a long cell", "no spaces"],
)
def test_the_text_is_found_beside_ids_addresses_and_labels(texts, separator):
    def row(index, text):
        return f"doc-{index}", text, f"https://example.org/all/the/films/{index}", "a very good one"

    text = table(("document", "remark", "url", "rating"), texts, row, delimiter=separator)
    assert read_with_columns(text) == ([(text,) for text in texts], ["remark"])


@pytest.mark.parametrize(("header", "name"), [("sentence", "a.csv"), ("sentence", "a.tsv"), ("Remark", "a.tsv")])
def test_one_column_is_not_cut_at_its_commas(header, name):
    assert read("\n".join([header, *REVIEWS]), name=name) == [(text,) for text in REVIEWS]


@pytest.mark.parametrize(
    "text",
    [
        "Price, EUR;remark\n1,5;the cat, it sat\n",
        "sep=;\nid;remark\n;\n \n;;;\n1;the cat, it sat",
        '\n,,\n"the\nremark",2024,\n"the cat, it sat",1,\n',
        "id\tthe, 'best', remark\n1\tthe cat, it sat\n",
        'My export\nof today\n\nid,text\n1,"the cat, it sat"\n',
        'My export;\n;\n"id";"Text"\n1;the cat, it sat\n',
    ],
    ids=["decimal commas", "hint and blank rows", "odd names", "quotes in a name", "title", "padded title"],
)
def test_tables_from_spreadsheets(text):
    assert read(text) == [("the cat, it sat",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,text\n1,the cat sat\n2,the dog ran, and sat\n", "Expected 2 columns, got 3: 2,the dog.*quote cells"),
        ("My export\nid,remark\n1,the cat sat\n", "Put the header first"),
        ('id,text\n1,"the\ncat"\n2,"He said "hi" to me"\n', "line 4: stray quote"),
        ('id,text\n1,"the cat sat\n2,the dog ran\n', "line 2: stray quote"),
        ("id,text\n1," + "word " * 2**21 + "\n2,the cat\n", "over 4 MiB"),
    ],
    ids=["unquoted comma", "title", "quote in a cell", "open quote", "huge row"],
)
def test_a_table_that_would_be_misread_is_refused(text, message):
    with pytest.raises(QuantplanError, match=message):
        read(text)


def test_quotes_may_be_text_in_a_tsv_file():
    said, texts = [], ['" the cat sat', '"No" said the dog', "the dog ran"]
    records = read("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts), name="a.tsv", tell=said.append)
    assert records == [(text,) for text in texts]
    assert said == ["a.tsv has a stray quote on line 2, so all of its quotes were read as text."]


@pytest.mark.parametrize("columns", [[], ["2"]])
def test_a_doubtful_header_is_named(columns):
    said = []
    assert read("0,the cat sat\n1,the dog ran\n", columns, tell=said.append) == [("the dog ran",)]
    assert said == ["The first row of rows.csv was taken as its header: ['0', 'the cat sat']."]


def test_a_title_that_was_taken_for_the_header_is_named():
    said = []
    read("My export\nid;remark\n1;the cat sat\n", tell=said.append)
    assert said == ["The first row of rows.csv was taken as its header: ['My export']."]


def test_a_named_column_shows_where_the_header_is():
    assert read("My export\nid;remark\n1;the cat sat\n", ["Remark"]) == [("the cat sat",)]


def test_a_label_with_the_name_of_a_column_is_no_header():
    assert read("remark,kind\nthe cat sat,review\n") == [("the cat sat",)]


def test_samples_are_spread_over_the_rows_that_have_text():
    text = "id,text\n" + "0,\n" * 50 + "".join(f'1,"{review}"\n' for review in REVIEWS)
    assert read(text, count=3) == [(REVIEWS[0],), (REVIEWS[4],), (REVIEWS[8],)]


def test_columns_by_name_or_number():
    text = table(("title", "body", "stars"), REVIEWS, lambda index, text: ("Dull", text, index))
    assert read(text, ["Title"])[0] == read(text, ["1"])[0] == ("Dull",)
    assert read(text, ["body", "title"])[0] == (REVIEWS[0], "Dull")
    with pytest.raises(QuantplanError, match=r"no column 'titel'\. Did you mean 'title'"):
        read(text, ["titel"])


@pytest.mark.parametrize(
    ("shape", "column"),
    [
        (lambda text: {"data": {"post": {"words": text}}}, "data.post.words"),
        (lambda text: {"parts": [{"kind": "p", "words": text}]}, "parts.words"),
        (lambda text: {"chat": [{"role": "user", "content": [{"type": "image"}, {"text": text}]}]}, "chat"),
    ],
)
def test_nested_json(shape, column):
    lines = "\n".join(json.dumps({"id": f"doc-{index}", **shape(text)}) for index, text in enumerate(REVIEWS))
    assert read_with_columns(lines, name="rows.jsonl") == ([(text,) for text in REVIEWS], [column])


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [{"role": "user", "content": "the cat sat"}, {"role": "assistant", "content": "the dog ran"}]},
        {"conversations": [{"from": "human", "value": "the cat sat"}, {"from": "gpt", "value": "the dog ran"}]},
        {"prompt": [{"role": "user", "content": "the cat sat"}], "completion": "the dog ran"},
    ],
)
def test_chats_go_through_the_template(line, chatty, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps(line))
    said = []
    batches = read_batches(tmp_path / "chat.jsonl", chatty, 1, tell=said.append)
    assert sentences(batches) == ["<s> user the cat sat assistant the dog ran"]
    assert f"column {next(iter(line))!r}" in said[0]


@pytest.mark.parametrize("words", [1000, 9000])
@pytest.mark.parametrize("length", [None, 5, 290])
def test_every_window_starts_as_the_model_expects(words, length, chatty, tmp_path):
    (tmp_path / "story.txt").write_text("cat " * words)
    windows = sentences(read_batches(tmp_path / "story.txt", chatty, 3, length=length))
    assert windows == ["<s>" + " cat" * ((length or 256) - 1)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"length": 301}, "at most 300 tokens"), ({"length": 1}, "no room"), ({"columns": ["a"]}, "--column is for")],
)
def test_options_that_do_not_fit_are_refused(options, message, chatty, tmp_path):
    (tmp_path / "story.txt").write_text("the cat")
    with pytest.raises(QuantplanError, match=message):
        read_batches(tmp_path / "story.txt", chatty, 1, **options)


def test_a_decoder_is_fed_what_the_model_writes(tmp_path):
    def t5():
        return zoo.language(
            "T5ForConditionalGeneration", num_decoder_layers=2, decoder_start_token_id=0, initializer_factor=5.0
        )

    source = with_tokenizer(tmp_path, t5)
    (tmp_path / "lines.txt").write_text("the cat sat\nthe dog ran off , down")
    for batch in read_batches(tmp_path / "lines.txt", source, 2):
        written = source.model.generate(batch["input_ids"], max_new_tokens=5)[:, :-1]
        assert torch.equal(batch["decoder_input_ids"][:, : written.shape[1]], written)


def test_the_options_reach_a_command(cli, chatty, tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\nthe cat,1\nthe dog ran off,2\n")
    assert "Reading column 'a' of rows.csv" in cli("draw", chatty.name, "--data", "rows.csv", "-o", "g.dot").err
    assert "no column 'c'" in cli("report", chatty.name, "--data", "rows.csv", "--column", "c", "-o", "r.html").err
    assert "at most 300" in cli("draw", chatty.name, "--data", "rows.csv", "--length", 301, "-o", "g.dot").err
