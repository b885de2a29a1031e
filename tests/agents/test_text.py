import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sparsefly.agents.text import decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
@example("°,0,0")  # which statistics take for cp1252
@example("# coding: latin-1\n1,KCα'β'")
def test_unicode_comes_back_as_it_was_written(encoding, text):
    assert decode(text.encode(encoding)) == text


@given(st.text("01,;\n äéµ€–“\xa0"))
def test_what_is_not_utf8_is_read_as_windows_writes_it(text):
    text = f"…,für\n{text}"
    assert decode(text.encode("cp1252")) == text


def test_an_encoding_that_is_not_known_spoils_only_its_own_letters():
    assert decode("神経、\n0,1\n".encode("shift-jis")).endswith("\n0,1\n")


def test_a_letter_far_down_a_long_file_decides_too():
    text = "1,2,3\n" * 2_000_000 + "5 µm – €\n"
    for encoding in ("utf-8", "cp1252"):
        assert decode(text.encode(encoding))[-20:] == text[-20:]
