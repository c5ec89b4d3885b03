"""Keeps a request's text out of the server's complaint about it, which the history stores."""

import re
from collections.abc import Iterator
from itertools import pairwise

_CUT = "[request text left out]"
_WORD = re.compile(r"\w+")
_QUOTED_NAME = re.compile(r"""(['"`])([a-z_.]+)\1""")
# What begins a quotation, a dump of the body or an escape. An apostrophe within a word does not.
_OPENING = re.compile(r"""(?<!\w)'|(?<==)\w?'|["`{<\\]|\[(?!key\])|[^\x00-\x7f]""")
_SHORTEST_PHRASE = 8


def without_request_text(complaint: str, request: bytes) -> str:
    """The complaint up to where it may begin to quote the HTTP request, or the reply."""
    body = request.partition(b"\r\n\r\n")[2].decode(errors="replace")
    start = min(_quote_starts(complaint, body), default=None)
    return complaint if start is None else f"{complaint[:start].rstrip()} {_CUT}".lstrip()


def _quote_starts(complaint: str, body: str) -> Iterator[int]:
    def blank_field_name(quoted: re.Match[str]) -> str:
        is_text = quoted[2] in body and f'"{quoted[2]}":' not in body
        return quoted[0] if is_text else " " * len(quoted[0])

    complaint = _QUOTED_NAME.sub(blank_field_name, complaint)
    if opening := _OPENING.search(complaint):
        yield opening.start()
    words = list(_WORD.finditer(complaint))
    for word, following in pairwise(words):
        phrase = complaint[word.start() : following.end()]
        if len(phrase) >= _SHORTEST_PHRASE and phrase in body:
            yield word.start()
    for word in words:
        # A number or a code within the text, or a text of one word.
        is_code = len(word[0]) > 3 and not word[0].replace("_", "").isalpha()
        within = is_code and (f" {word[0]}" in body or f"{word[0]} " in body)
        if within or f'":"{word[0]}"' in body:
            yield word.start()
