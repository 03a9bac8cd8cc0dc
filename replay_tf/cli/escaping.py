"""Escapes what the commands print. Names and strings from files must not drive the terminal."""

import contextlib
import logging
from collections.abc import Iterator


def escaped(text: str) -> str:
    """Returns the text on one line, with each unprintable character as Python would write it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escaped_lines(text: str) -> str:
    """Escapes a text of several lines, and keeps its line breaks."""
    return "\n".join(map(escaped, text.split("\n")))


class _EscapedRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return escaped(super().getMessage())


@contextlib.contextmanager
def escaped_logs() -> Iterator[None]:
    """Escapes the messages that any logger gets during the block."""
    usual = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_EscapedRecord)
    try:
        yield
    finally:
        logging.setLogRecordFactory(usual)
