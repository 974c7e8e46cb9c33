import pytest

from quant import QuantplanError
from quant.tuning.goals import read_goal


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ("125000", 125_000),
        ("125k", 125_000),
        ("0.125M", 125_000),
        ("125\N{NO-BREAK SPACE}kB", 125_000),
        (" 6 mb ", 6_000_000),
        ("4.2GB", 4_200_000_000),
        (".5GiB", 2**29),
        ("3MiB", 3 * 2**20),
    ],
)
def test_sizes_as_people_spell_them(size, wanted):
    assert read_goal(size=size).value == wanted


@pytest.mark.parametrize(
    "size", ["0,125MB", "1,500MB", "1,5GB", "1 500 MB", "1.2.3GB", "4GB 500MB", "4 monkeys", "-1MB", ""]
)
def test_a_size_in_doubt_is_refused(size):
    with pytest.raises(QuantplanError, match=r"Cannot read the size.*decimal point"):
        read_goal(size=size)
