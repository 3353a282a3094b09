"""Finding the labels of a folder of images, in a data set that does not state where they are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ivyolo.data.description import UNSPLIT, SplitSource
from ivyolo.data.folders import (
    CAMERA_WORDS,
    LABEL_WORDS,
    camera_named_in,
    files_below,
    find,
    split_named_in,
    subfolders,
)
from ivyolo.data.formats.labels import PER_IMAGE, WHOLE_SET, per_image_files, whole_set_format
from ivyolo.data.image_folders import NAMED_PARTS, with_part
from ivyolo.data.pairing import loose_key
from ivyolo.imaging.images import SUFFIXES

_MOST_WHOLE_SET_FILES = 50  # a folder with more JSON or XML files than this has one for each image


class LabelPlace(NamedTuple):
    """A folder or a file of labels, and the camera that its path says they were drawn on."""

    path: Path
    camera: str | None


@dataclass(frozen=True)
class LabelSearch:
    """Where to look for labels, and what the YAML file says about them."""

    root: Path
    labels_from: str | None = None
    label_format: str | None = None
    folder_wins: bool = False  # as in YOLO, where `train:` implies the `labels` folder beside it

    def candidates(self, source: SplitSource, split: str) -> list[LabelPlace]:
        """All that could be the source's labels. More than one is for the caller to resolve."""
        folders = self._label_folders(source)
        if folders and self.folder_wins:
            return folders
        places = folders + self._beside_images(source) + self._whole_set_files(source, split)
        if len(places) > 1:
            places = [p for p in places if p.path.is_file() or self._names_images(p.path, source)]
        return places

    def _cameras(self, source: SplitSource) -> Iterator[tuple[str, Path]]:
        """Each camera's images. Where both cameras are labelled, the infrared labels are used."""
        for camera, folder in (("infrared", source.infrared), ("visible", source.visible)):
            if folder and self.labels_from in (None, camera):
                yield camera, folder

    def _depths(self, folder: Path) -> range:
        """Which of a folder's last parts may be replaced without leaving the data set."""
        inside = folder.is_relative_to(self.root)
        parts = len(folder.relative_to(self.root).parts) if inside else len(folder.parents)
        return range(1, min(NAMED_PARTS, parts) + 1)

    def _label_folders(self, source: SplitSource) -> list[LabelPlace]:
        for folders, camera in self._label_folders_by_preference(source):
            filled = [
                f for f in dict.fromkeys(folders) if any(per_image_files(f, self.label_format))
            ]
            if filled:
                return [LabelPlace(folder, camera) for folder in filled]
        return []

    def _label_folders_by_preference(
        self, source: SplitSource
    ) -> Iterator[tuple[list[Path], str | None]]:
        # A camera's own: `ir/labels` for `ir/images`, or `labels/ir` for `images/ir`.
        for camera, images in self._cameras(source):
            if camera_named_in("/".join(images.parts[-NAMED_PARTS:])) == camera:
                for depth in self._depths(images):
                    if images.parts[-depth].lower() == "images":
                        folders = with_part(images, depth, LABEL_WORDS)
                        yield [f for f in folders if self._names_camera(f) == camera], camera

        # For both cameras: `labels/train` for `visible/train`.
        images = source.images
        for depth in self._depths(images):
            yield with_part(images, depth, LABEL_WORDS), self.labels_from
        # `labels/train` for `visible/images/train`, and then one flat folder for all splits.
        for depth in self._depths(images):
            base = images.parents[depth - 1]
            common = [p for p in images.parts[-depth:] if p in (source.infrared or images).parts]
            for tail in [*(f"/{part}" for part in common), ""]:
                folders = [path for word in LABEL_WORDS for path in find(base, word + tail)]
                yield [folder for folder in folders if folder.is_dir()], self.labels_from
        if images == self.root:
            yield [f for f in subfolders(images) if f.name.lower() in LABEL_WORDS], self.labels_from

        # `labels_ir/train` for `ir/train`.
        for camera, images in self._cameras(source):
            words = CAMERA_WORDS[camera]
            names = [name for w in words for name in (f"labels_{w}", f"{w}_labels")]
            for depth in self._depths(images):
                yield with_part(images, depth, names), camera

    def _names_camera(self, path: Path) -> str | None:
        inside = path.is_relative_to(self.root)
        parts = (self.root.name, *path.relative_to(self.root).parts) if inside else path.parts
        named = map(camera_named_in, reversed(parts[-NAMED_PARTS:]))
        return next(filter(None, named), None)

    def _beside_images(self, source: SplitSource) -> list[LabelPlace]:
        shared = source.visible == source.infrared
        for camera, images in self._cameras(source):
            has_label_folder = any(f.name.lower() in LABEL_WORDS for f in subfolders(images))
            if not (images == self.root and has_label_folder) and self._names_images(
                images, source
            ):
                return [LabelPlace(images, self.labels_from if shared else camera)]
        return []

    def _names_images(self, folder: Path, source: SplitSource) -> bool:
        """Whether any label file in a folder is named like one of the source's images."""
        labels = set(_stems(per_image_files(folder, self.label_format)))
        images = (files_below(f, SUFFIXES) for f in (source.visible, source.infrared) if f)
        return bool(labels) and any(stem in labels for files in images for stem in _stems(files))

    def _whole_set_files(self, source: SplitSource, split: str) -> list[LabelPlace]:
        """COCO or CVAT files: those named for the split, or else those named for no split."""
        if self.label_format in PER_IMAGE:
            return []
        near = [self.root]
        for images in filter(None, (source.infrared, source.visible)):
            near += [images, *(images.parents[depth - 1] for depth in self._depths(images))]
        folders = list(dict.fromkeys(near))
        for folder in list(folders):
            folders += [
                f for f in subfolders(folder) if f.name.lower().startswith(("anno", "label"))
            ]
        files = [file for folder in dict.fromkeys(folders) for file in self._whole_sets_in(folder)]

        if split != UNSPLIT:
            named = [file for file in files if self.split_of(file) == split]
            like_folder = [
                file for file in files if source.images.name.lower() in file.stem.lower()
            ]
            files = named or like_folder or [file for file in files if not self.split_of(file)]
        for camera, _ in self._cameras(source):
            if own := [file for file in files if self._camera_of_file(file) == camera]:
                return [LabelPlace(file, camera) for file in own]
        return [LabelPlace(file, self.labels_from) for file in files]

    def _whole_sets_in(self, folder: Path) -> Iterator[Path]:
        for label_format, suffix in WHOLE_SET.items():
            files = find(folder, f"*{suffix}") if self.label_format in (None, label_format) else []
            if len(files) <= _MOST_WHOLE_SET_FILES:
                yield from (file for file in files if whole_set_format(file) == label_format)

    def _relative(self, path: Path) -> str:
        inside = path.is_relative_to(self.root)
        return str(path.relative_to(self.root)) if inside else "/".join(path.parts[-NAMED_PARTS:])

    def split_of(self, path: Path) -> str | None:
        """The split that a file of labels is named for, or else that its folder is."""
        return split_named_in(path.stem) or split_named_in(self._relative(path))

    def _camera_of_file(self, path: Path) -> str | None:
        return camera_named_in(self._relative(path))


def _stems(files: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (loose_key(name.rpartition("/")[2]) for _, name in files)
