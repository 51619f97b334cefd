"""Keeping users' text from driving a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Colours and the cursor moves of progress bars pass. Other sequences could retitle or reprogram a terminal.
_UNSAFE_IN_A_LOG = re.compile(r"\x1b(?!\[[\d;]*[mKA])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A name or a message, with its control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_log(text: str) -> str:
    return _UNSAFE_IN_A_LOG.sub("\ufffd", text)
