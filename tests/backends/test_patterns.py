import re

from hypothesis import given, settings
from hypothesis import strategies as st

from quant.backends.patterns import from_start, matching

NAMES = ["a", "b", "ab", "aab", "a.1", "a.10", "a.1.b", "b.a_b"]
PIECES = ["a", "b", "1", r"\.", ".", ".*", "a?", "b*", "a{2}", "|", "(a|b)", "$", "[|a]", r"\d+"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=4).map("".join))
def test_matches_as_re_does(pattern):
    assert matching(pattern, NAMES) == [name for name in NAMES if re.match(pattern, name)]


def test_a_pattern_seems_to_take_whole_numbers_and_names():
    assert matching(from_start("a.1.*").seems, NAMES) == ["a.1", "a.1.b"]
    assert matching(from_start("a").seems, NAMES) == ["a", "a.1", "a.10", "a.1.b"]
