"""Turns the bytes of a user's table into text."""

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_16", "utf_8", "cp1252", "latin_1"]  # Latin-1 fits any bytes


def decode(data: bytes) -> str:
    """As its byte-order mark says, or else as UTF-8, or else as Windows' Western code page."""
    # With an empty sample the first encoding that fits wins. The library's statistics are made for
    # prose, and take short UTF-8 tables for cp1252.
    found = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(found.best())
