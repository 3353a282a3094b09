"""The public data sets that need more than their folders' names, as they are downloaded.

Each is known by names that are peculiar to it. LLVIP, M3FD and SMOD are not here, since they open
as a user's own folders do.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ivyolo.data.dataset import Margin
from ivyolo.data.description import UNSPLIT, Conventions, Description, SplitSource
from ivyolo.data.folders import SPLITS, find, one_of
from ivyolo.data.formats.coco import HIT_UAV_CLASSES
from ivyolo.data.formats.labels import per_image_files
from ivyolo.data.pairing import Marker
from ivyolo.data.user_splits import find_split_lists

_FOLDER_WORDS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


def _preferred(root: Path, patterns: Sequence[str], what: str, key: str) -> Path | None:
    """What the first of the patterns that matches anything matches."""
    return next(filter(None, (one_of(find(root, p), root, what, key) for p in patterns)), None)


@dataclass(frozen=True)
class Layout:
    """A data set's places, as patterns for ``folders.find`` in order of preference.

    ``{s}`` stands for a split's name. Without it, ``lists`` make the splits.
    """

    title: str
    visible: Sequence[str]
    infrared: Sequence[str]
    labels: Mapping[str, Sequence[str]]  # by the camera that they were drawn on
    conventions: Conventions
    lists: Mapping[str, str] = field(default_factory=dict)
    evidence: str | None = None  # something more that must be there

    def describe(
        self, root: Path, labels_from: str | None, labels: Path | None
    ) -> Description | None:
        """None if ``root`` is not laid out like this. The other arguments are the user's."""
        if self.evidence and not find(root, self.evidence):
            return None
        splits: dict[str, list[SplitSource]] = {}
        if "{s}" in self.infrared[0] or ("{s}" in self.labels["infrared"][0] and not labels):
            for split, words in _FOLDER_WORDS.items():
                sources = (self._source(root, word, labels_from, labels) for word in words)
                if source := next(filter(None, sources), None):
                    splits[split] = [source]
        elif whole := self._source(root, "", labels_from, labels):
            lists = {split: path for split, name in self.lists.items() for path in find(root, name)}
            for split, path in (find_split_lists(root) or lists).items():
                splits[split] = [replace(whole, frames=path)]
            splits = splits or {UNSPLIT: [whole]}
        if not any(source.labels for (source,) in splits.values()):
            return None
        return Description(self.title, root, splits, self.conventions)

    def _source(
        self, root: Path, word: str, labels_from: str | None, labels: Path | None
    ) -> SplitSource | None:
        def place(patterns: Sequence[str], what: str, key: str) -> Path | None:
            return _preferred(root, [pattern.format(s=word) for pattern in patterns], what, key)

        visible = place(self.visible, "the visible images", "train_rgb")
        infrared = place(self.infrared, "the infrared images", "train_ir")
        if not (visible or infrared):
            return None
        if labels:
            return SplitSource(visible, infrared, labels, labels_from or "infrared")
        for camera in [labels_from] if labels_from and labels_from in self.labels else self.labels:
            if labels := place(self.labels[camera], "the labels", "train_labels"):
                return SplitSource(visible, infrared, labels, labels_from or camera)
        has_own_images = "{s}" in self.infrared[0]
        return SplitSource(visible, infrared) if has_own_images else None


HIT_UAV = Conventions(names=HIT_UAV_CLASSES)
KAIST = Conventions(
    names=("person",),
    ignore=("people", "cyclist", "person?", "person?a", "__ignore__"),
    rotated=False,
    skip_unlabelled=True,
    markers=(Marker(subfolder="visible"), Marker(subfolder="lwir")),
)
_KAIST_SETS = {"train": ("set0[0-5]",), "test": ("set0[6-9]", "set1[01]")}
_KAIST_LISTS = {"train": "train-all-02.txt", "test": "test-all-20.txt"}
_KAIST_LABELS = ("*sanitized*", "annotations", "annotations*", "*annotation*.json")

_FLIR = Conventions(
    names=("person", "car", "bicycle"), aliases={"bike": "bicycle"}, drop=("dog",), rotated=False
)
_FLIR_ALIGNED = replace(
    _FLIR, markers=(Marker(ending="_RGB"), Marker(ending="_PreviewData")), skip_unlabelled=True
)
_VEDAI_CLASSES = {
    "1": "car",
    "2": "truck",
    "4": "tractor",
    "5": "camper",
    "7": "motorcycle",
    "8": "bus",
    "9": "van",
    "10": "other",
    "11": "pickup",
    "23": "boat",
    "31": "plane",
}

LAYOUTS = (
    Layout(
        title="DroneVehicle",
        visible=["{s}/{s}img"],
        infrared=["{s}/{s}imgr"],
        labels={"infrared": ["{s}/{s}labelr"], "visible": ["{s}/{s}label"]},
        conventions=Conventions(
            names=("car", "truck", "bus", "van", "freight car"),
            aliases={"feright car": "freight car", "feright": "freight car", "truvk": "truck"},
            drop=("*",),
            margin=Margin((840, 712), 100),
            rotated=True,
            skip_unlabelled=True,
        ),
        evidence="*/*imgr",
    ),
    Layout(
        title="FLIR aligned",
        visible=["JPEGImages"],
        infrared=["JPEGImages"],
        labels={"infrared": ["Annotations"]},
        conventions=_FLIR_ALIGNED,
        lists={"train": "align_train.txt", "val": "align_validation.txt"},
        evidence="JPEGImages/*_PreviewData.*",
    ),
    Layout(
        title="FLIR aligned (COCO form)",
        visible=["images_rgb_{s}/data"],
        infrared=["images_thermal_{s}/data"],
        labels={"infrared": ["meta/thermal/flir_{s}.json", "meta/thermal/*{s}.json"]},
        conventions=_FLIR_ALIGNED,
    ),
    Layout(
        title="FLIR ADAS v1",
        visible=["{s}/RGB"],
        infrared=["{s}/thermal_8_bit", "{s}/thermal_16_bit"],
        labels={"infrared": ["{s}/thermal_annotations.json"]},
        conventions=replace(_FLIR, drop_unknown=True, registered=False),
    ),
    Layout(
        title="RGBT-Tiny",
        visible=["images"],
        infrared=["images"],
        labels={
            "infrared": ["annotations_coco/instances_01_{s}2017.json"],
            "visible": ["annotations_coco/instances_00_{s}2017.json"],
        },
        conventions=Conventions(markers=(Marker(subfolder="00"), Marker(subfolder="01"))),
        evidence="images/*/01",
    ),
    *(
        Layout(
            title="VEDAI",
            visible=[f"Vehicules{side}"],
            infrared=[f"Vehicules{side}"],
            labels={"infrared": [f"Annotations{side}"]},
            conventions=Conventions(
                names=tuple(_VEDAI_CLASSES.values()),
                aliases=_VEDAI_CLASSES,
                drop_unknown=True,
                markers=(Marker(ending="_co"), Marker(ending="_ir")),
                label_format="vedai",
                rotated=True,
            ),
        )
        for side in (1024, 512)
    ),
)


def _kaist_labels(root: Path, sets: str) -> Path | None:
    """The best labels that cover these sets. Sanitized ones often cover only the training sets."""

    def covers(path: Path) -> bool:
        if path.is_file():
            return path.suffix.lower() == ".json"
        return any(re.search(sets, name) for _, name in per_image_files(path, None))

    for pattern in _KAIST_LABELS:
        if labels := one_of(filter(covers, find(root, pattern)), root, "the labels", "labels"):
            return labels
    return None


def _describe_kaist(root: Path, labels_from: str | None, labels: Path | None) -> Description | None:
    if not find(root, "images/set*/V*/lwir"):
        return None
    images = find(root, "images")[0]
    present = [path.name.lower() for path in find(images, "set*")]
    users_lists = find_split_lists(root)
    splits = {}
    for split in SPLITS:
        sets = _KAIST_SETS.get(split, ())
        choices: list[Path | str] = [s for s in sets if any(re.fullmatch(s, p) for p in present)]
        if users_lists:
            choices, sets = [users_lists[split]] if split in users_lists else [], ("set",)
        elif sets:
            names = _KAIST_LISTS[split], f"{split}-all-*.txt", f"{split}*.txt"
            patterns = [folder + name for name in names for folder in ("imageSets/", "")]
            path = _preferred(root, patterns, f"the {split} frames", f"{split}_frames")
            choices = [path] if path else choices
        if choices:
            own = labels or _kaist_labels(root, "|".join(sets))
            camera = labels_from or "infrared"
            splits[split] = [SplitSource(images, images, own, camera, c) for c in choices]
    return Description("KAIST", root, splits, KAIST) if splits else None


def describe_public(root: Path, labels_from: str | None, labels: Path | None) -> Description | None:
    """The description of ``root`` if it is one of these data sets."""
    describers = [*(layout.describe for layout in LAYOUTS), _describe_kaist]
    return next(
        filter(None, (describe(root, labels_from, labels) for describe in describers)), None
    )
