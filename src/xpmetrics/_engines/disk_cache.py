"""Keeps compiled kernels between processes. Any failure only costs a compilation."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_FILES = 2000


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """Return `build()`, whose result `recipe` must determine: source, compiler and target."""
    folder = _folder()
    if folder is None:
        return build()
    name = hashlib.sha256(recipe.encode()).hexdigest()
    path = folder / f"{name}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(name, stored[32:]):
            return stored[32:]
    code = build()
    with contextlib.suppress(OSError):
        draft = folder / f"{name}.{os.getpid()}.{threading.get_ident()}.kernel"
        draft.write_bytes(_checksum(name, code) + code)
        draft.replace(path)  # a reader sees the whole file or none
        _prune(folder)
    return code


def _folder() -> Path | None:
    chosen = os.environ.get("XPMETRICS_CACHE_DIR")
    if chosen == "":
        return None
    folder = Path(chosen) if chosen else platformdirs.user_cache_path("xpmetrics")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    # The files are machine code that we will run, so nobody else may be able to write them.
    is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return folder if is_private else None


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _prune(folder: Path) -> None:
    with os.scandir(folder) as entries:
        files = [entry for entry in entries if entry.name.endswith(".kernel")]
    if len(files) > MOST_FILES:
        for entry in sorted(files, key=lambda entry: entry.stat().st_mtime)[: MOST_FILES // 2]:
            Path(entry.path).unlink(missing_ok=True)
