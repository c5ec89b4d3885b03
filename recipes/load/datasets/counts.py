"""Parses token counts as people and spreadsheets write them, such as `1,024` or `512.0`."""

import re
import unicodedata

_LARGEST_COUNT = 10**9
# A count is whole, so a mark before three digits groups thousands, unless they are all zeros.
_GROUPED = re.compile(r"([1-9]\d{0,2}([,. '’_])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")


def parse_count(value: object, column: str, separator: str = ",") -> int:
    """A count, or ValueError with the cause. `separator` is the one between the file's cells."""
    if type(value) is str and len(value) < 10 and value.isdecimal():
        return int(value)
    text = "" if value is None else unicodedata.normalize("NFKC", str(value)).strip()
    if not text:
        raise ValueError(f"{column} has no value")
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(text)):
        if not re.fullmatch(r"\d+[.,]000", text):
            text = grouped[1].replace(grouped[2], "")
        elif separator != ",":
            raise ValueError(
                f"{column} {text!r} may be {text[:-4]} or {text[:-4]}000; drop the mark"
            )
        else:  # between commas, the decimal mark is a point
            text = text.replace(",", "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = -1.0
    if not (0 <= number <= _LARGEST_COUNT and number.is_integer()):
        raise ValueError(f"{column} must be a whole number of tokens, not {value!r:.40}")
    return int(number)
