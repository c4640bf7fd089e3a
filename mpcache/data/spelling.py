"""Text that looks the same but is stored differently."""

import re
import unicodedata
from decimal import Decimal

# Zero-width spaces, byte-order marks, soft hyphens and direction marks, which copied text often carries.
INVISIBLE = re.compile("[\u00ad\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\u3164\ufeff\uffa0]")
# Joiners, variation selectors and tags shape Persian, Indic and emoji text, so a name keeps them.
SHAPING = re.compile("[\u034f\u200c\u200d\u2800\ufe00-\ufe0f\U000e0000-\U000e007f]")
DECIMAL = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d{1,30})?([eE][+-]?\d{1,2})?")


def without_invisible(text: str) -> str:
    return text.strip() if text.isascii() else INVISIBLE.sub("", text).strip()


def tidied(name: str) -> str:
    """Normalise a name to one Unicode form, with single spaces and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", without_invisible(name)).split()) or name


def appearance(name: str) -> str:
    """Return a key that is equal for names that look the same."""
    return tidied(SHAPING.sub("", name))


def shortest_number(text: str) -> str:
    """Write a number in its shortest form: 1.0 and 1e0 become 1. Other text, even 007, is unchanged."""
    if not DECIMAL.fullmatch(text):
        return text
    plain = f"{Decimal(text) or Decimal():f}"  # -0 is 0
    return plain.rstrip("0").rstrip(".") if "." in plain else plain
