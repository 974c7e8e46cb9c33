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


@pytest.mark.parametrize("text", [WESTERN, LATE_ACCENT, "café"], ids=["short", "late", "one word"])
def test_windows_1252_is_read_and_named(read, text):
    with pytest.warns(UserWarning, match="read as Windows-1252. If 'é"):
        assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize("data", ["Привет, как дела\n".encode("cp1251") * 5, "café\n".encode() * 50 + b"caf\xe9 noir"])
def test_other_bytes_never_pass_for_windows_1252_in_silence(read, data):
    with pytest.warns(UserWarning, match="is garbled, save it as UTF-8"):
        read(data)


@pytest.mark.parametrize("data", [CHINESE.encode()[:-2], WESTERN.encode("utf-16")[:-1]], ids=["utf-8", "utf-16"])
def test_a_file_cut_inside_a_character_is_refused(read, data):
    with pytest.raises(QuantplanError, match="cut short"):
        read(data)
