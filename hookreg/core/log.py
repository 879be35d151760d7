"""The run's log. INFO and above also reach the terminal; DEBUG goes to log.txt alone."""

import logging

log = logging.getLogger("hookreg")

_CONTROL = [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _CONTROL} | {ord("\n"): "\n  "}


def as_plain_text(message: str) -> str:
    """Spell out control codes and indent further lines, so that no text can pass for an entry."""
    return message if message.isprintable() else message.translate(_ESCAPES)
