"""Finding the cameras' folders, by their names, in a data set that does not state them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ivyolo.data.description import UNSPLIT, SplitSource
from ivyolo.data.folders import (
    CAMERA_OF_WORD,
    CAMERA_WORDS,
    LABEL_WORDS,
    SPLITS,
    camera_named_in,
    files_below,
    find,
    one_of,
    split_named_in,
    split_of_word,
    subfolders,
    words_of,
)
from ivyolo.data.pairing import holds_both_cameras
from ivyolo.errors import InputError
from ivyolo.imaging.images import SUFFIXES

YAML_EXAMPLE = (
    "`train_rgb: FOLDER`, `train_ir: FOLDER` and `train_labels: FOLDER`, and the same for val"
)
NAMED_PARTS = 3  # how many of a folder's last parts may name its camera and its split

_IMAGE_WORDS = ("images", "image", "imgs", "img", "jpegimages", "imagesir", "set")
_INFRARED_IMAGES = ("image", "imagesir", *(f"images_{word}" for word in CAMERA_WORDS["infrared"]))
_VISIBLE_WORD = re.compile(rf"(?<![a-z])({'|'.join(CAMERA_WORDS['visible'])})(?![a-z])")
_HIT_UAV_NAME = re.compile(r"[01]_\d{2,3}_\d0_[01]_\d{5}(_jpg\.rf\.\w+)?")


def with_part(folder: Path, depth: int, parts: Sequence[str]) -> list[Path]:
    """The existing folders that differ from ``folder`` in its part ``depth`` from the end."""
    tail = folder.parts[len(folder.parts) - depth + 1 :]
    base = folder.parents[depth - 1]
    return [p for part in parts for p in find(base, "/".join((part, *tail))) if p.is_dir()]


def infrared_beside(visible: Path) -> Path | None:
    """The folder whose path is that of ``visible`` with the other camera's name in it."""
    for depth in range(1, min(NAMED_PARTS, len(visible.parents)) + 1):
        part = visible.parts[-depth].lower()
        if _VISIBLE_WORD.search(part):
            names = [_VISIBLE_WORD.sub(word, part) for word in CAMERA_WORDS["infrared"]]
        else:
            names = list(_INFRARED_IMAGES) if part == "images" else []
        folders = with_part(visible, depth, names)
        if infrared := one_of(folders, visible, "its infrared images", "train_ir"):
            return infrared
    return None


def is_hit_uav(folder: Path) -> bool:
    """HIT-UAV's file names give the daylight, altitude, camera angle, weather and a number."""
    names = [name.rpartition("/")[2] for _, name in islice(files_below(folder, SUFFIXES), 20)]
    return bool(names) and all(map(_HIT_UAV_NAME.fullmatch, names))


def camera_of_folder(root: Path, folder: Path) -> str | None:
    """The camera that a folder's path names, from the data set's own folder down."""
    if not folder.is_relative_to(root):
        return camera_named_in("/".join(folder.parts[-NAMED_PARTS:]))
    return camera_named_in(str(folder.relative_to(root))) or CAMERA_OF_WORD.get(root.name.lower())


def lone_source(root: Path, folder: Path, cameras: str | None) -> SplitSource:
    """For a folder with no partner: it holds both cameras' images, or those of one."""
    if holds_both_cameras(folder):
        return SplitSource(folder, folder)
    camera = camera_of_folder(root, folder) or ("infrared" if is_hit_uav(folder) else cameras)
    if camera == "visible":
        return SplitSource(folder, None)
    if camera == "infrared":
        return SplitSource(None, folder)
    raise InputError(
        f"{folder}: found no infrared folder for these images. If they are from one camera alone,"
        f" give --cameras visible or --cameras infrared. Else write a YAML file with {YAML_EXAMPLE}"
    )


def _is_known(word: str) -> bool:
    return word in _IMAGE_WORDS or word in CAMERA_OF_WORD or bool(split_of_word(word))


def _is_plain(name: str) -> bool:
    """Whether a name is made of nothing but words for images, cameras and splits."""
    words = words_of(name)
    return all(map(_is_known, words)) and any(word != "set" for word in words)


def _may_hold_images(folder: Path) -> bool:
    words = words_of(folder.name)
    if any(word in LABEL_WORDS for word in words):
        return False
    return _is_plain(folder.name) or bool(
        split_named_in(folder.name) or camera_named_in(folder.name)
    )


def _holds_images(folder: Path) -> bool:
    return any(files_below(folder, SUFFIXES))


def _are_sequences(named: Sequence[Path], others: Sequence[Path]) -> bool:
    """Whether names such as ``test_flight``, or ``test1`` and ``test2``, are of recordings."""
    if others and not any(_is_plain(folder.name) for folder in named):
        return True
    meanings = {tuple(words_of(folder.name)) for folder in named}
    return len(named) > 1 and len(meanings) == 1


def _candidates(folder: Path, depth: int, unused: list[Path]) -> Iterator[Path]:
    """The deepest folders of images that are named for images, cameras or splits."""
    children = subfolders(folder) if depth < NAMED_PARTS else []
    named = [child for child in children if _may_hold_images(child) and _holds_images(child)]
    others = [c for c in children if depth and named and c not in named and _holds_images(c)]
    if depth and _are_sequences(named, others):
        named = []
    if not named:
        yield from [folder] if depth else []
        return
    unused += others
    for child in named:
        yield from _candidates(child, depth + 1, unused)


def _source_among(root: Path, folders: Sequence[Path], cameras: str | None) -> SplitSource:
    """The source that one split's folders make."""
    infrared = [folder for folder in folders if camera_of_folder(root, folder) == "infrared"]
    others = [folder for folder in folders if folder not in infrared]
    partners = {folder: infrared_beside(folder) for folder in others}
    paired = [folder for folder in others if partners[folder] in folders]
    if visible := one_of(paired, root, "the visible images", "train_rgb"):
        return SplitSource(visible, partners[visible])
    first = one_of(others, root, "the images", "train_rgb")
    second = one_of(infrared, root, "the infrared images", "train_ir")
    if first and second:
        return SplitSource(first, second)
    return lone_source(root, folders[0], cameras)


def _by_split(root: Path, candidates: Sequence[Path]) -> dict[str, list[Path]]:
    """Each split's folders. Plain names such as ``train`` win over others such as ``train_old``."""
    plain: dict[str, list[Path]] = defaultdict(list)
    others: dict[str, list[Path]] = defaultdict(list)
    for folder in candidates:
        name = str(folder.relative_to(root))
        (plain if _is_plain(name) else others)[split_named_in(name) or UNSPLIT].append(folder)

    has_plain_names = bool(plain)
    splits = {}
    for split in (*SPLITS, UNSPLIT):
        # A folder such as `thermal_8_bit` may still be the missing camera's.
        known = {None, *(camera_of_folder(root, folder) for folder in plain[split])}
        named = [folder for folder in others[split] if camera_of_folder(root, folder) not in known]
        if folders := plain[split] + named if has_plain_names else others[split]:
            splits[split] = folders
    if list(splits) == [UNSPLIT] or (plain[UNSPLIT] and "train" not in splits):
        return {UNSPLIT: splits[UNSPLIT]}
    return {split: folders for split, folders in splits.items() if split != UNSPLIT}


def find_image_folders(
    root: Path, cameras: str | None
) -> tuple[dict[str, list[SplitSource]], list[Path]]:
    """Each split's folders, without labels, and the other folders of images that were seen."""
    unused: list[Path] = []
    candidates = list(_candidates(root, 0, unused))
    if not candidates:
        has_images = any(path.suffix.lower() in SUFFIXES for path in find(root, "*.*"))
        if has_images or holds_both_cameras(root):
            return {UNSPLIT: [lone_source(root, root, cameras)]}, []
        raise _nothing_found(root)

    splits = {
        split: [_source_among(root, folders, cameras)]
        for split, folders in _by_split(root, candidates).items()
    }
    used = {folder for (source,) in splits.values() for folder in (source.visible, source.infrared)}
    unused += [folder for folder in candidates if folder not in used]
    if not any(source.visible and source.infrared for (source,) in splits.values()):
        (first,) = next(iter(splits.values()))
        partners = _possible_partners(root, first.images, candidates)
        if partners and cameras in (None, "both"):
            raise InputError(
                f"{first.images}: {partners[0]} has images of the same names. If they are the other"
                f" camera's, write a YAML file with {YAML_EXAMPLE}. Else give --cameras"
            )
        unused += partners
    return splits, unused


def _possible_partners(root: Path, images: Path, candidates: Sequence[Path]) -> list[Path]:
    """The folders of no known name, such as ``flir``, whose images are named like these."""

    def stems(folder: Path) -> set[str]:
        return {name.rpartition("/")[2] for _, name in files_below(folder, SUFFIXES)}

    others = [f for f in subfolders(root) if not any(c.is_relative_to(f) for c in candidates)]
    own = stems(images)
    return [folder for folder in others if not own.isdisjoint(stems(folder))]


def _nothing_found(root: Path) -> InputError:
    inner = [f.name for f in subfolders(root)[:20] if any(_candidates(f, 0, []))]
    if inner:
        return InputError(f"{root}: is no data set itself; name {' or '.join(inner)} in it")
    contents = ", ".join(path.name for path in find(root, "*")[:8]) or "nothing"
    return InputError(
        f"{root}: found {contents}, but no pair of visible and infrared folders. Write a YAML"
        f" file with {YAML_EXAMPLE}"
    )
