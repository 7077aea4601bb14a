"""Our files as people save them, and as they break."""

import re
import tracemalloc

import pytest

from pytest_amdgpu.base import files
from pytest_amdgpu.base.errors import SetupError


@pytest.fixture
def read(tmp_path):
    def read(value, encoding="utf-8"):
        path = tmp_path / "matrix.json"
        path.write_bytes(f'{{"format_version": 1,\r\n"x": {value}}}'.encode(encoding, "surrogatepass"))
        return files.read_document(path, "matrix", dict, 1)["x"]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_unicode_encoding_reads_the_same(read, encoding):
    assert read('["é设😀", 1.5, {"a": {"a": true}}]', encoding) == ["é设😀", 1.5, {"a": {"a": True}}]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('[{"é": 1}, {"é": {"é": 1},\n "é": 2}]', 'line 3, column 2: the key "é" is there twice'),
        ('{"a": 1, "\\u0061": 2}', 'the key "a" is there twice'),
        ('{"\\ud800": 1, "\\ud800": 2}', 'the key "\\ud800" is there twice'),
        ('[{"a":' * 32 + "1" + "}]" * 32, "nested more than 64 deep"),
        ("NaN", "holds NaN"),
        ("-Infinity", "holds -Infinity"),
        ("1e999", "out of range"),
        ("9" * 5000, "out of range"),
        ('"\\ud800 alone"', "is not a valid matrix"),
        ('"\ud800"', "line 2: this is not UTF-8"),
        ("[1 2]", "line 2, column 9: this is not JSON"),
        ("[" + "[]," * files.MOST_BRACKETS + "1]", "1,000,000 opening brackets"),
        ("[" + "1," * files.MOST_COMMAS + "1]", "more than 2,000,000 commas"),
    ],
    ids=range(13),
)
def test_a_bad_value_is_named(read, value, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read(value)


def test_the_deepest_nesting_is_read(read):
    assert read("[" * 63 + "1000" + "]" * 63)


def test_the_size_limit_is_stated(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(SetupError, match="larger than 48 MiB"):
        files.read_text(tmp_path / "large", "matrix")


def test_backslashes_take_little_memory(read):
    size = 1 << 20
    tracemalloc.start()
    try:
        assert len(read('"' + "\\" * size + '"')) == size // 2
        assert tracemalloc.get_traced_memory()[1] < 10 * size
    finally:
        tracemalloc.stop()
