import pytest

from quant import QuantplanError
from quant.files import read_text

pytestmark = pytest.mark.filterwarnings("error")

WESTERN = "The café’s “naïve” menu costs 5 €\nand more\n"  # noqa: RUF001
CHINESE = "今天天气很好。我们去公园散步。\n" * 20
LATE_ACCENT = "a plain line\n" * 30_000 + "café\n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", 2**22)

    return read


@pytest.mark.parametrize("text", [WESTERN, CHINESE, LATE_ACCENT, "a: 1", ""], ids=lambda text: ascii(text[:5]))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_unicode_is_read_without_a_word(read, text, encoding, line_end):
    assert read(text.replace("\n", line_end).encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (CHINESE.encode()[:-2], 20),
        (CHINESE.encode()[1:], 1),
        (WESTERN.encode("utf-16")[:-1], 2),
        ("café\n".encode() * 50 + b"caf\xe9 noir", 51),
        ("café\n".encode() + b"caf\xe9 noir", 2),
        (WESTERN.encode("utf-8-sig") + b"\xff and so on", 3),
        (LATE_ACCENT.encode("cp1252"), 30_001),
        ("Привет".encode("cp1251"), 1),
    ],
    ids=["cut", "cut start", "cut utf-16", "stray byte", "one of each", "after a mark", "western", "cyrillic"],
)
def test_a_damaged_file_or_a_code_page_is_refused_with_its_line(read, data, line):
    with pytest.raises(QuantplanError, match=f"line {line}: not valid UTF.*cut short.*save the file as UTF-8"):
        read(data)
