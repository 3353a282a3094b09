"""Recognising the frames that weights were trained on.

Frames are known by the bytes of their image files, since names are reused between data sets and
splits, and change when files are moved.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ivyolo.data.dataset import PairedDataset

_BYTES = 6  # of each digest; two large data sets then share one by chance once in a million times


@dataclass(frozen=True)
class TrainedOn:
    """What a checkpoint remembers of its training data."""

    digests: Mapping[str, frozenset[bytes]]  # by camera
    category_ids: Mapping[str, int | str] | None = None  # each class's id in the training labels

    @classmethod
    def of(cls, dataset: PairedDataset) -> "TrainedOn":
        """For weights that train on ``dataset``."""
        digests: dict[str, set[bytes]] = {}
        for frame in dataset.digests:
            for camera, digest in frame.items():
                digests.setdefault(camera, set()).add(digest[:_BYTES])
        category_ids: dict[str, int | str] = {}
        for number, position in (dataset.category_ids or {}).items():
            if position >= 0:
                value = int(number) if number.isdecimal() else number
                category_ids.setdefault(dataset.names[position], value)
        return cls(
            {camera: frozenset(own) for camera, own in digests.items()}, category_ids or None
        )

    def after(self, earlier: Mapping[str, Any] | None) -> "TrainedOn":
        """With the frames of the weights that were fine-tuned, given in their JSON form."""
        merged = dict(self.digests)
        for camera, digests in TrainedOn.from_json(earlier).digests.items():
            merged[camera] = merged.get(camera, frozenset()) | digests
        return TrainedOn(merged, self.category_ids)

    def recognises(self, dataset: PairedDataset) -> list[bool]:
        """For each frame, whether its images were trained on, in the cameras that both have."""
        if not self.digests:
            return [False] * len(dataset)  # without reading the images
        answers = []
        for frame in dataset.digests:
            shared = frame.keys() & self.digests.keys()
            known = [frame[camera][:_BYTES] in self.digests[camera] for camera in shared]
            answers.append(bool(known) and all(known))
        return answers

    def to_json(self) -> dict[str, Any]:
        """The form that checkpoints store."""
        images = {
            camera: base64.b64encode(b"".join(sorted(digests))).decode()
            for camera, digests in sorted(self.digests.items())
        }
        return {"images": images, "category_ids": self.category_ids}

    @classmethod
    def from_json(cls, values: Mapping[str, Any] | None) -> "TrainedOn":
        """The inverse of ``to_json``. Weights that remember nothing recognise no frame."""
        digests = {}
        for camera, text in (values or {}).get("images", {}).items():
            joined = base64.b64decode(text)
            digests[camera] = frozenset(
                joined[i : i + _BYTES] for i in range(0, len(joined), _BYTES)
            )
        return cls(digests, (values or {}).get("category_ids"))
