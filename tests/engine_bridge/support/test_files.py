import gzip

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import read_json, read_text, read_toml

SAVED_AS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize("lines", [1, 70_000])
def test_text_reads_alike_however_it_was_saved(tmp_path, pack, encoding, lines):
    text = "Où est le café “crème”?\n" * lines
    (path := tmp_path / "saved").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["5 €", "€", "ok? what ©", "¿Qué? ¡Sí!", "# coding: cp1252 café"])
def test_short_and_odd_texts_are_read_as_written(tmp_path, text, encoding):
    (path := tmp_path / "short").write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize("lead", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_files_start_may_end_amid_a_character(tmp_path, lead, encoding):
    text = "x" * lead + "请介绍一下北京的历史😀😀😀 ok\n" * 50_000
    (path := tmp_path / "long").write_bytes(text.encode(encoding))
    assert read_text(path) == text


def test_utf8_may_follow_a_long_start_in_ascii(tmp_path):
    text = "plain text\n" * 100_000 + "café\n"
    (path := tmp_path / "late").write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"plain text\n" * 100_000 + b"caf\xe9\n", "changes its encoding"),
        (b"a\0\0\1\2\3" * 50, "not a text file"),
        (gzip.compress(b"cut short" * 50)[:-9], "damaged or cut"),
    ],
    ids=["mixed", "binary", "cut"],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, data, cause):
    (path := tmp_path / "bad").write_bytes(data)
    with pytest.raises(BadInput, match=cause):
        read_text(path)


@pytest.mark.parametrize(
    ("read", "text", "name"),
    [
        (read_toml, "a = 1\nchunk =\u00a0512", "NO-BREAK SPACE"),
        (read_toml, "name = \u201cx\u201d", "LEFT DOUBLE QUOTATION MARK"),
        (read_json, '{"a":\u00a01}', "NO-BREAK SPACE"),
    ],
)
def test_a_character_that_only_looks_like_ascii_is_named(tmp_path, read, text, name):
    (path := tmp_path / "pasted").write_text(text, encoding="utf-8")
    with pytest.raises(BadInput, match=name):
        read(path)
