"""Telling the label formats apart, and reading a file in whichever it has."""

import os
from collections.abc import Iterator
from pathlib import Path

from ivyolo._support.files import AnyPath
from ivyolo.data.folders import files_below
from ivyolo.data.formats import coco, cvat, labelme, text, voc
from ivyolo.data.formats.annotation import LabelFile, Rows

# The formats with a file for each image, and those with one file for all, with their suffixes.
PER_IMAGE = dict.fromkeys(text.PARSERS, ".txt") | {"voc": ".xml", "labelme": ".json"}
WHOLE_SET = {"coco": ".json", "cvat": ".xml"}

_NOT_LABELS = ("classes", "readme")
_PEEK = 1 << 16


def _ends(path: AnyPath) -> bytes:
    """A file's first and last bytes, which is enough to tell its format."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(_PEEK)
            file.seek(max(len(start), os.fstat(file.fileno()).st_size - _PEEK))
            return start + file.read()
    except OSError:
        return b""  # reading it will say why


def whole_set_format(path: AnyPath) -> str | None:
    """``coco`` or ``cvat`` if the file looks like one of those."""
    content = _ends(path)
    if os.fspath(path).lower().endswith(".xml"):
        return "cvat" if b"<image " in content or b"<track " in content else None
    is_result_list = content.lstrip().startswith(b"[")
    has_keys = any(key in content for key in (b'"images"', b'"image_id"', b'"annotations"'))
    return "coco" if has_keys and not is_result_list else None


def per_image_files(folder: Path, label_format: str | None) -> Iterator[tuple[str, str]]:
    """The label files below a folder, each as its path and its name without the suffix."""
    suffixes = frozenset(PER_IMAGE.values())
    if label_format:
        suffixes &= {PER_IMAGE.get(label_format)}
    # Looking into every file would be slow, so the first real one vouches for its suffix.
    vouched = {"txt"}
    for path, name in files_below(folder, suffixes):
        if name.rpartition("/")[2].lower() in _NOT_LABELS:
            continue
        suffix = path.rpartition(".")[2].lower()
        if suffix in vouched or _labels_one_image(path, suffix):
            vouched.add(suffix)
            yield path, name


def _labels_one_image(path: str, suffix: str) -> bool:
    if suffix == "xml":
        return whole_set_format(path) is None and not path.lower().endswith(".aux.xml")
    content = _ends(path)
    return b'"shapes"' in content or not content.rstrip().endswith((b"}", b"]"))  # or is damaged


def read_per_image(path: str, label_format: str | None) -> Rows:
    """Read a file that labels one image."""
    suffix = path.rpartition(".")[2].lower()
    if suffix == "txt":
        return text.read(path, label_format)
    return voc.read(path) if suffix == "xml" else labelme.read(path)


def read_whole_set(path: Path) -> LabelFile:
    """Read a file that labels many images."""
    return cvat.read(path) if path.suffix.lower() == ".xml" else coco.read(path)
