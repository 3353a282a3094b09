"""Reading and writing files, with errors that name them."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ivyolo.errors import InputError

AnyPath = str | os.PathLike[str]
MEGABYTE = 1 << 20
_LONGEST_NAME = 200  # bytes; file systems allow 255


def read_bytes(path: AnyPath, limit: int) -> bytes:
    """The whole file, unless it has more than ``limit`` bytes."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            if os.fstat(file.fileno()).st_size > limit:
                raise InputError(f"{path}: larger than the limit of {limit // MEGABYTE} MB")
            return file.readall()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: AnyPath, limit: int = 16 * MEGABYTE) -> str:
    """UTF-8, with or without a byte order mark."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


def read_json(path: AnyPath, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """A file of up to 2 GB. ``object_hook`` is that of ``json.loads``."""
    try:
        return json.loads(read_text(path, 2048 * MEGABYTE), object_hook=object_hook)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply to be read") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None


@contextlib.contextmanager
def _errors_naming(path: AnyPath) -> Iterator[None]:
    """A failed write, as on a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """Yield a path to write, which replaces ``path`` only once it is whole and on disk."""
    path = Path(path)
    partial = path.with_name(f".partial.{path.name}")
    try:
        with _errors_naming(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: AnyPath, content: bytes) -> None:
    """Replace the file whole, or not at all."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: AnyPath, value: Any) -> None:
    """As ``write_bytes``, for JSON."""
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def write_output(path: Path, content: bytes) -> None:
    """Write one of many new files, and make its folder. It does not wait for the disk."""
    with _errors_naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


class OutputFile(contextlib.AbstractContextManager):
    """A text file that grows. Other programs see each write at once."""

    def __init__(self, path: Path, append: bool = False) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = path.open("a" if append else "x", encoding="utf-8")

    def write(self, text: str) -> None:
        """Raises an ``OSError`` that names the file."""
        with _errors_naming(self._path):
            self._file.write(text)
            self._file.flush()

    def __exit__(self, *_: object) -> None:
        with _errors_naming(self._path):
            self._file.close()


def safe_file_name(text: str) -> str:
    """Any text as part of a file's name. Letters of any script stay, and the rest is escaped.

    A text that is too long is cut, and ends in a hash that keeps it apart from others.
    """
    name = "".join(
        c if c.isprintable() and not c.isascii() else quote(c, safe="", errors="replace")
        for c in text
    )
    encoded = name.encode()
    if len(encoded) <= _LONGEST_NAME:
        return name
    start = encoded[:_LONGEST_NAME].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(encoded).hexdigest()[:8]}"


def require_unused(path: AnyPath, advice: str = "choose another") -> Path:
    """Refuse a file that exists or a folder that holds anything, so that nothing is overwritten."""
    path = Path(path)
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(f"{path}: already in use, and was left as it is; {advice}")
    return path


def new_folder(stem: str) -> Path:
    """Make ``runs/stem``, or ``runs/stem-2`` and so on where that exists."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
