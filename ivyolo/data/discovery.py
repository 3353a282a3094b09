"""Finding the cameras' folders and the labels of a data set that is none of the known ones."""

import re
from pathlib import Path

from ivyolo.data.description import UNSPLIT, SplitSource
from ivyolo.data.folders import SPLIT_WORDS, files_below, find
from ivyolo.errors import InputError

_VISIBLE = ("visible", "vis", "vi", "rgb", "color", "colour")
_INFRARED = ("infrared", "ir", "lwir", "thermal", "tir")
_INFRARED_IMAGES = ("image", "imagesir", *(f"images_{word}" for word in _INFRARED))
_LABELS = ("labels", "annotations", "annotation", "labeltxt")
LABEL_SUFFIXES = frozenset({".txt", ".xml"})

# Where visible images may be, with {c} a camera's name and {s} a split's.
_PLACES = (
    *("{c}/images/{s}", "{c}/{s}/images", "{c}/{s}", "{s}/{c}/images", "{s}/images/{c}", "{s}/{c}"),
    *("images/{c}/{s}", "images/{c}_{s}", "images/{s}/{c}", "images/{s}", "{s}/images"),
    *("{c}/images", "images/{c}", "{c}", "images"),
)
_DEPTH = 3  # how many of a folder's last parts may name its camera

EXAMPLE = "`train_rgb: FOLDER`, `train_ir: FOLDER` and `train_labels: FOLDER`, and the same for val"


def _word(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])")


_VISIBLE_WORD, _INFRARED_WORD = _word(_VISIBLE), _word(_INFRARED)


def _with_part(folder: Path, depth: int, *parts: str) -> list[Path]:
    """The existing folders that differ from ``folder`` in its part ``depth`` from the end."""
    tail = folder.parts[len(folder.parts) - depth + 1 :]
    base = folder.parents[depth - 1]
    return [p for part in parts for p in find(base, "/".join((part, *tail))) if p.is_dir()]


def _last_parts(folder: Path) -> list[tuple[int, str]]:
    return [(d, folder.parts[-d].lower()) for d in range(1, min(_DEPTH, len(folder.parents)) + 1)]


def infrared_beside(visible: Path) -> Path | None:
    """The folder whose path is that of ``visible`` with the other camera's name in it."""
    for depth, part in _last_parts(visible):
        if _VISIBLE_WORD.search(part):
            found = _with_part(visible, depth, *(_VISIBLE_WORD.sub(w, part) for w in _INFRARED))
        else:
            found = _with_part(visible, depth, *_INFRARED_IMAGES) if part == "images" else []
        if len(found) > 1:
            raise InputError(
                f"{visible}: its infrared images could be {' or '.join(map(str, found))}. Say which"
                f" in a YAML file, with {EXAMPLE}"
            )
        if found:
            return found[0]
    return None


def _holds_labels(folder: Path) -> bool:
    return any(name.lower() != "classes" for _, name in files_below(folder, LABEL_SUFFIXES))


def _own_labels(images: Path, camera_word: re.Pattern[str]) -> list[Path]:
    """The label folders of one camera: those whose path still names it."""
    parts = _last_parts(images)
    if not any(camera_word.search(part) for _, part in parts):
        return []
    return [f for d, part in parts if part == "images" for f in _with_part(images, d, *_LABELS)]


def _shared_labels(visible: Path, infrared: Path) -> list[Path]:
    for depth, _ in _last_parts(visible):
        if found := _with_part(visible, depth, *_LABELS):
            return found
    # Without the camera's part of the path, or without any more of it.
    for depth, _ in _last_parts(visible):
        base = visible.parents[depth - 1]
        tails = [p.lower() for p in visible.parts[-depth:] if p in infrared.parts[-depth:]]
        for tail in (*(f"/{part}" for part in tails), ""):
            if found := [p for name in _LABELS for p in find(base, name + tail) if p.is_dir()]:
                return found
    return []


def _coco_files(root: Path, visible: Path, infrared: Path, split: str) -> list[Path]:
    """Those named for the split, or else in its own folders, or else any."""
    patterns = "*.json", *(f"{name}/*.json" for name in _LABELS)
    common = [path for pattern in patterns for path in find(root, pattern)]
    folders = dict.fromkeys((infrared, visible, visible.parent))
    own = [path for folder in folders if folder != root for path in find(folder, "*.json")]
    for words in (SPLIT_WORDS.get(split, (UNSPLIT,)), (visible.name.lower(),)):
        pattern = _word(tuple(map(re.escape, words)))
        if named := [path for path in common + own if pattern.search(path.stem.lower())]:
            return named
    return own or common


def labels_beside(
    root: Path, visible: Path, infrared: Path, split: str, labels_from: str | None
) -> tuple[Path, str | None]:
    """Where the labels are, and which camera they were drawn on if the place says so."""
    cameras = {"infrared": (infrared, _INFRARED_WORD), "visible": (visible, _VISIBLE_WORD)}
    wanted = [camera for camera in cameras if labels_from in (None, camera)]
    searches = [
        *((lambda c=camera: _own_labels(*cameras[c]), camera) for camera in wanted),
        (lambda: _shared_labels(visible, infrared), labels_from),
        *((lambda c=camera: [cameras[c][0]], camera) for camera in wanted),
        (lambda: _coco_files(root, visible, infrared, split), labels_from),
    ]
    for search, camera in searches:
        found = [path for path in search() if path.is_file() or _holds_labels(path)]
        if len(found) > 1:
            raise InputError(
                f"{visible}: its labels could be {' or '.join(map(str, found))}. Say which in a"
                " YAML file, with `labels:`, or `train_labels:` and `val_labels:`"
            )
        if found:
            return found[0], camera
    raise InputError(
        f"{visible}: found no labels for these images. Write a YAML file with {EXAMPLE}"
    )


def discover(
    root: Path, labels_from: str | None, labels: Path | None
) -> dict[str, list[SplitSource]]:
    """The splits of a folder in one of the YOLO-style layouts."""
    for place in _PLACES:
        splits = {}
        for split, words in SPLIT_WORDS.items() if "{s}" in place else [(UNSPLIT, ("",))]:
            patterns = dict.fromkeys(place.format(c=c, s=s) for c in _VISIBLE for s in words)
            folders = [
                path for pattern in patterns for path in find(root, pattern) if path.is_dir()
            ]
            pairs = [(path, other) for path in folders if (other := infrared_beside(path))]
            if len(pairs) > 1:
                raise InputError(
                    f"{root}: the visible images could be {' or '.join(str(p) for p, _ in pairs)}."
                    f" Say which in a YAML file, with {EXAMPLE}"
                )
            for pair in pairs:
                found = (
                    (labels, labels_from)
                    if labels
                    else labels_beside(root, *pair, split, labels_from)
                )
                splits[split] = [SplitSource(*pair, *found)]
        if splits:
            return splits
    found_here = ", ".join(path.name for path in find(root, "*")[:8]) or "nothing"
    raise InputError(
        f"{root}: found {found_here}, but no pair of visible and infrared folders. Write a YAML"
        f" file with {EXAMPLE}"
    )
