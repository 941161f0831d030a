import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ppl_devices.compiler.backends import cache as _cache
from ppl_devices.compiler.backends.cpp.library import load_library
from ppl_devices.compiler.errors import CompileError, NoCompilerError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PPL_DEVICES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(number):
    return load_library(f'extern "C" int answer() {{ return {number}; }}').answer()


def test_only_the_same_source_is_served_without_a_compiler(monkeypatch):
    assert answer(1) == 1
    monkeypatch.setenv("CXX", "absent-compiler")
    assert answer(1) == 1
    with pytest.raises(NoCompilerError, match="absent-compiler"):
        answer(2)


def test_a_compiler_is_not_served_what_another_built(monkeypatch):
    for number in (7, 8):
        monkeypatch.setenv("CXX", f"c++ -DNUMBER={number}")
        assert answer("NUMBER") == number


def test_another_processor_does_not_share_an_entry(monkeypatch):
    answer(1)
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setattr(_cache, "_processor", lambda: "another")
    with pytest.raises(NoCompilerError):
        answer(1)


def test_a_damaged_entry_is_built_again(cache):
    answer(3)
    (entry,) = cache.iterdir()
    start = entry.read_bytes()[:500]
    entry.unlink()  # Writing over a loaded library would crash this process.
    entry.write_bytes(start)
    assert answer(3) == 3
    assert [path.stat().st_size > 500 for path in cache.iterdir()] == [True]


def test_compilers_that_race_leave_only_whole_entries(cache):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, [4, 5] * 3)) == [4, 5] * 3
    assert {path.suffix for path in cache.iterdir()} == {".so"}
    assert all(_cache.find(path.name.partition("-")[0], None) for path in cache.iterdir())


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch):
    monkeypatch.setenv("PPL_DEVICES_CACHE_DIR", os.path.join(os.devnull, "cache"))
    assert answer(6) == 6


def test_a_compiler_error_is_quoted():
    with pytest.raises(CompileError, match="undeclared_name"):
        answer("undeclared_name")
