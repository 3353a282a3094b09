"""The public data sets, as they are downloaded. Another one is another entry in LAYOUTS."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ivyolo.data.dataset import Margin
from ivyolo.data.description import UNSPLIT, Conventions, Description, SplitSource
from ivyolo.data.folders import SPLIT_WORDS, find_first, read_list


@dataclass(frozen=True)
class Layout:
    """Each place is patterns for ``folders.find``, parted by ``|`` in order of preference.

    ``{s}`` in the images' places stands for a split's name; without it, ``lists`` make the splits.
    """

    title: str
    visible: str
    infrared: str
    labels: str
    conventions: Conventions
    labelled_camera: str | None = "infrared"
    visible_labels: str | None = None  # the other choice, where both cameras are labelled
    lists: Mapping[str, str] = field(default_factory=dict)
    evidence: str | None = None  # something more that must be there

    def describe(
        self, root: Path, labels_from: str | None, labels: Path | None
    ) -> Description | None:
        """None if ``root`` is not laid out like this."""
        if self.evidence and not find_first(root, *self.evidence.split("|")):
            return None
        splits = {}
        if "{s}" in self.visible:
            for split, words in SPLIT_WORDS.items():
                sources = (self._source(root, word, labels_from, labels) for word in words)
                if source := next(filter(None, sources), None):
                    splits[split] = [source]
        elif whole := self._source(root, "", labels_from, labels):
            for split, patterns in self.lists.items():
                if path := find_first(root, *patterns.split("|")):
                    splits[split] = [replace(whole, selection=read_list(path))]
            splits = splits or {UNSPLIT: [whole]}
        return Description(self.title, splits, self.conventions) if splits else None

    def _source(
        self, root: Path, word: str, labels_from: str | None, labels: Path | None
    ) -> SplitSource | None:
        def place(patterns: str) -> Path | None:
            return find_first(root, *patterns.format(s=word).split("|"))

        visible, infrared = place(self.visible), place(self.infrared)
        if labels is None:
            labels = place(self.labels)
            if self.visible_labels and (labels_from == "visible" or not labels):
                labels, labels_from = place(self.visible_labels), "visible"
        if not (visible and infrared and labels):
            return None
        return SplitSource(visible, infrared, labels, labels_from or self.labelled_camera)


_FLIR = Conventions(
    ("person", "car", "bicycle"), aliases={"bike": "bicycle"}, dropped=frozenset({"dog"})
)
_FLIR_ALIGNED = replace(_FLIR, endings=("_rgb", "_previewdata"), every_frame_labelled=False)
KAIST = Conventions(
    ("person",),
    regions=frozenset({"people", "cyclist", "person?", "person?a", " ignore "}),
    folders=("visible", "lwir"),
    sequences={"train": r"set0[0-5]", "test": r"set(0[6-9]|1[01])"},
    every_frame_labelled=False,
)
_VEDAI_CLASSES = {
    **{"1": "car", "2": "truck", "4": "tractor", "5": "camper", "7": "motorcycle", "8": "bus"},
    **{"9": "van", "10": "other", "11": "pickup", "23": "boat", "31": "plane"},
}
_VEDAI = Conventions(
    tuple(_VEDAI_CLASSES.values()),
    aliases=_VEDAI_CLASSES,
    drop_unknown=True,
    endings=("_co", "_ir"),
    label_format="vedai",
    rotated=True,
)

LAYOUTS = (
    Layout(
        "DroneVehicle",
        *("{s}/{s}img", "{s}/{s}imgr", "{s}/{s}labelr"),
        Conventions(
            ("car", "truck", "bus", "van", "freight car"),
            aliases={"feright car": "freight car", "feright": "freight car", "truvk": "truck"},
            dropped=frozenset({"*"}),
            margin=Margin((840, 712), 100),
            rotated=True,
            every_frame_labelled=False,
        ),
        visible_labels="{s}/{s}label",
    ),
    Layout(
        "FLIR aligned",
        *("JPEGImages", "JPEGImages", "Annotations"),
        _FLIR_ALIGNED,
        lists={"train": "align_train.txt", "val": "align_validation.txt"},
        evidence="align_*.txt|JPEGImages/*_PreviewData.*",
    ),
    Layout(
        "FLIR aligned (COCO form)",
        *("images_rgb_{s}/data", "images_thermal_{s}/data", "meta/thermal/*{s}.json"),
        _FLIR_ALIGNED,
    ),
    Layout(
        "FLIR ADAS v1",
        *("{s}/RGB", "{s}/thermal_8_bit|{s}/thermal_16_bit", "{s}/thermal_annotations.json"),
        replace(_FLIR, drop_unknown=True),
    ),
    Layout(
        "KAIST",
        *("images", "images", "annotations|annotations*|*annotation*.json"),
        KAIST,
        lists={
            "train": "imageSets/train-all-02.txt|imageSets/train-all-*.txt|imageSets/train*.txt",
            "test": "imageSets/test-all-20.txt|imageSets/test-all-*.txt|imageSets/test*.txt",
        },
        evidence="images/set*/V*/lwir",
    ),
    Layout(
        "LLVIP",
        *("visible/{s}", "infrared/{s}", "Annotations"),
        Conventions(every_frame_labelled=False),
        labelled_camera=None,
        evidence="Annotations/*.xml",
    ),
    Layout("M3FD", "Vis", "Ir", "Annotation", Conventions(), labelled_camera=None),
    Layout(
        "M3FD (YOLO form)",
        *("vi", "ir", "labels"),
        Conventions(),
        labelled_camera=None,
        lists={"train": "meta/train.txt", "val": "meta/val.txt"},
    ),
    Layout("VEDAI", "Vehicules1024", "Vehicules1024", "Annotations1024", _VEDAI),
    Layout("VEDAI", "Vehicules512", "Vehicules512", "Annotations512", _VEDAI),
)
