"""Reading and writing files, with errors that name them."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ivyolo.errors import InputError

AnyPath = str | os.PathLike[str]
MEGABYTE = 1 << 20


def read_bytes(path: AnyPath, limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            if os.fstat(file.fileno()).st_size > limit:
                raise InputError(f"{path}: larger than the limit of {limit // MEGABYTE} MB")
            return file.readall()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: AnyPath, limit: int = 16 * MEGABYTE) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


def read_json(path: AnyPath) -> Any:
    try:
        return json.loads(read_text(path, 2048 * MEGABYTE))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """Yield a path to write, which replaces ``path`` only once it is whole and on disk."""
    path = Path(path)
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: AnyPath, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: AnyPath, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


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
