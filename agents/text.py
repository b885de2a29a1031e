"""Turns the bytes of a user's table into text."""

from charset_normalizer import from_bytes


def decode(data: bytes) -> str:
    """As its byte-order mark says, or else as UTF-8, or else as Windows' Western code page."""
    # With one byte as its sample and no threshold, the library takes the first encoding that fits.
    # Its statistics, made for prose, take short UTF-8 tables for cp1252. Latin-1 fits any bytes.
    encodings = ["utf_16", "utf_8", "cp1252", "latin_1"]
    found = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=1e9,
        cp_isolation=encodings,
        preemptive_behaviour=False,
    )
    return str(found.best())
