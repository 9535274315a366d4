"""Text and YAML files are read the same, however an editor or a spreadsheet saved them."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import decode_text
from fedcausal_app.stored.yaml_files import read_yaml

TEXTS = [
    "",
    "é",
    "×",
    "path,label\na.png,café\n",
    "path;label\r\na.png;5 µm ± 1° – “É”\r\n",
    "path,label\na.png,×猫×\n",
    "target: дждa猫😀",
    "# coding: cp1252\ntarget: ñ\n",
    "a\0\x1b\x7f\té\x0c\n",
    "path,label\n" + "a.png,x\n" * 1000 + "b.png,é\n",
]
# UTF-32's mark begins with UTF-16's. Neither reading of such a file gives a table or settings.
any_bytes = st.binary(max_size=40).filter(lambda raw: not raw.startswith(codecs.BOM_UTF32_LE))


def by_rule(raw):
    """UTF-16 if it is marked so, else UTF-8 if it is valid, else Windows-1252."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_short_and_odd_texts_in_every_encoding(text):
    assert decode_text(text.encode()) == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert decode_text(f"\ufeff{text}".encode(encoding)) == text
    windows = text.encode("cp1252", errors="ignore")
    assert decode_text(windows) == windows.decode("cp1252")


@settings(max_examples=500)
@given(any_bytes | st.text(max_size=12).map(str.encode))
def test_the_encoding_follows_a_rule_and_is_never_guessed(raw):
    try:
        expected = by_rule(raw)
    except UnicodeDecodeError:
        return
    assert decode_text(raw) == expected


def test_binary_files_are_refused():
    raw = b"\x89PNG\r\n\x1a\n\x00\x81\x8d"
    with pytest.raises(UnicodeError, match="not text"):
        decode_text(raw)
    Path("a.yaml").write_bytes(raw)
    with pytest.raises(InputError, match="not a text file"):
        read_yaml(Path("a.yaml"))


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("a:\n\tb: 1\n        c: 2\n", {"a": {"b": "1", "c": "2"}}),
        ("a:\n\xa0\xa0b:\xa0x\xa0y\n", {"a": {"b": "x\xa0y"}}),
        ("a: [no, 007, 1e-4]\nb:\n", {"a": ["no", "007", "1e-4"], "b": None}),
        ("<<: {a: 1, b: 2}\nb: 3\n", {"a": "1", "b": "3"}),
    ],
)
def test_yaml_as_people_type_it(text, content):
    Path("a.yaml").write_text(text, encoding="utf-8")
    assert read_yaml(Path("a.yaml")) == content
