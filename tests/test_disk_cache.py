"""Whatever is wrong with the cache of compiled kernels, it costs only a compilation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from xpmetrics._engines import disk_cache
from xpmetrics._engines.disk_cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XPMETRICS_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def is_reused(recipe="recipe"):
    cached(recipe, lambda: b"first")
    return {b"first": True, b"second": False}[cached(recipe, lambda: b"second")]


def test_a_recipe_is_built_once(folder):
    assert is_reused()
    assert cached("another recipe", lambda: b"other") == b"other"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[:-1], lambda old: old + b"\0", lambda old: old[:-1] + b"?"],
    ids=["empty", "cut", "extended", "changed"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    cached("recipe", lambda: b"old")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert is_reused()


def test_a_sound_file_under_another_name_is_not_used(folder):
    recipes = ["one", "two"]
    for recipe in recipes:
        cached(recipe, recipe.encode)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert [cached(recipe, recipe.encode) for recipe in recipes] == [b"one", b"two"]


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert not is_reused()


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    def refuse(*_):  # permissions would not stop a superuser
        raise PermissionError

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert not is_reused()


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    assert is_reused()
    folder.chmod(0o777)
    assert cached("recipe", lambda: b"rebuilt") == b"rebuilt"


def test_an_empty_setting_turns_it_off(monkeypatch):
    monkeypatch.setenv("XPMETRICS_CACHE_DIR", "")
    assert not is_reused()


def test_the_oldest_files_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_FILES", 4)
    for number in range(4):
        cached(str(number), lambda: b"old")
    (folder / "notes.txt").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert is_reused()
    assert len(list(folder.glob("*.kernel"))) == 3
    assert (folder / "notes.txt").exists()


def test_processes_share_real_kernels_and_survive_damage(folder):
    def run(count):
        script = "import xpmetrics as xm; print(xm.mean_absolute_error([1, 2], [2, 4]))"
        command = [sys.executable, "-W", "error", "-c", script]
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
        assert [process.communicate()[0].strip() for process in processes] == [b"1.5"] * count

    run(3)
    (path,) = folder.iterdir()
    sound, inode = path.read_bytes(), path.stat().st_ino
    run(1)
    assert path.stat().st_ino == inode
    path.write_bytes(sound[: len(sound) // 2])
    run(1)
    assert path.read_bytes() == sound
