"""The data sets of the experiments, and those that are derived from them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml

from ivyolo import boxes
from ivyolo._support.files import write_bytes, write_json
from ivyolo.data import open_dataset
from ivyolo.data.collection import Collection
from ivyolo.imaging.images import write_image
from ivyolo.imaging.preparation import BLANK


@dataclass(frozen=True)
class DataSets:
    """Where the three data sets are, and a folder for what is derived from them."""

    street: Path | None
    hit_uav: Path | None
    flir: Path | None
    derived: Path

    def path(self, name: str) -> Path | None:
        """The data set called ``name``, which is made if need be. None if its source is absent."""
        if name == "flir":
            return self.flir
        if name.startswith("street") and self.street:
            if name == "street-tenth":
                return _thin_out(self.street, 10, self.derived / name)
            if name == "street-rotated":
                return _rotate_pairs(self.street, self.derived / name)
            return self.street
        if name.startswith("hit-uav") and self.hit_uav:
            if name == "hit-uav-fifth":
                return _thin_out(self.hit_uav / "rotate_xml", 5, self.derived / name)
            return self.hit_uav / "normal_xml"
        return None


def _thin_out(data: Path, step: int, folder: Path) -> Path:
    """``data`` with every ``step``-th training frame, and its other splits whole."""
    if not (folder / "data.yaml").exists():
        folder.mkdir(parents=True, exist_ok=True)
        collection = Collection(data)
        names = [frame.name for frame in collection.split("train").frames[::step]]
        write_bytes(folder / "train.txt", "\n".join(names).encode())
        settings = yaml.safe_load(collection.to_yaml())
        settings["train_frames"] = str((folder / "train.txt").resolve())
        write_json(folder / "data.yaml", settings)
    return folder / "data.yaml"


def _rotate_pairs(data: Path, folder: Path) -> Path:
    """``data`` with each pair rotated about its centre by a seeded angle."""
    if (folder / "data.yaml").exists():
        return folder / "data.yaml"
    shutil.rmtree(folder, ignore_errors=True)
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        dataset = open_dataset(data, split)
        for kind in ("visible", "infrared", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index, sample in enumerate(dataset):
            size = np.array(sample.infrared.shape[::-1])
            matrix = cv2.getRotationMatrix2D((size - 1) / 2, random.uniform(-180, 180), 1)
            name = f"{split}/{split}{index}"
            for camera in ("visible", "infrared"):
                image = getattr(sample, camera)
                rotated = cv2.warpAffine(image, matrix, size, borderValue=(BLANK,) * 3)
                write_image(folder / camera / f"{name}.png", rotated)
            corners = boxes.to_corners(sample.boxes).numpy() - 0.5
            corners = (corners @ matrix[:, :2].T + matrix[:, 2] + 0.5) / size
            in_view = (np.abs(corners.mean(1) - 0.5) < 0.5).all(1)
            rows = np.column_stack((sample.labels, corners.reshape(-1, 8)))[in_view]
            np.savetxt(folder / "labels" / f"{name}.txt", rows, "%.6g")
    settings = {"train": "visible/train", "val": "visible/val", "names": dataset.names}
    write_json(folder / "data.yaml", settings)
    return folder / "data.yaml"
