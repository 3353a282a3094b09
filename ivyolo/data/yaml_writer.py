"""A description as a YAML file that states everything, so that opening it looks for nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ivyolo.data.description import UNSPLIT, Conventions, Description, SplitSource


def to_yaml(description: Description) -> str:
    """The file may be saved anywhere, since ``path`` is absolute."""
    values: dict[str, Any] = {
        "layout": description.title,
        "path": str(description.root),
        "cameras": description.cameras,
    }
    cameras = {source.labels_from for source in description.sources() if source.labels}
    for split, sources in description.splits.items():
        values |= _places(description.root, split, sources, with_camera=len(cameras) > 1)
    if len(cameras) == 1 and None not in cameras:
        values["labels_from"] = cameras.pop()
    values |= _conventions(description.conventions)
    if description.homography:
        values["homography"] = description.homography.to_json()
    return yaml.safe_dump(
        values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=1000
    )


def _places(
    root: Path, split: str, sources: Sequence[SplitSource], with_camera: bool
) -> dict[str, Any]:
    def text(value: Path | str | None) -> str:
        if isinstance(value, Path) and value.is_relative_to(root):
            value = value.relative_to(root)
        return str(value or "")

    prefix = "" if split == UNSPLIT else f"{split}_"
    columns: dict[str, list[Any]] = {
        f"{prefix}rgb" if prefix else "visible": [source.visible for source in sources],
        f"{prefix}ir" if prefix else "infrared": [source.infrared for source in sources],
        f"{prefix}labels": [source.labels for source in sources],
        f"{prefix}labels_from": [source.labels_from for source in sources if with_camera],
        f"{prefix}frames": [source.frames for source in sources],
    }
    return {
        key: text(column[0]) if len(set(column)) == 1 else list(map(text, column))
        for key, column in columns.items()
        if any(column)
    }


def _conventions(rules: Conventions) -> dict[str, Any]:
    """Names, format and kind of box, and of the rest what is not the default."""
    defaults = Conventions()
    values: dict[str, Any] = {
        "format": rules.label_format,
        "rotated": rules.rotated,
        "names": list(rules.names) if rules.names else None,
        "aliases": dict(rules.aliases) or None,
        "drop": list(rules.drop) or None,
        "stated_size": rules.stated_size,
    }
    if tuple(rules.ignore) != defaults.ignore or set(rules.ignore) & set(rules.names or ()):
        values["ignore"] = list(rules.ignore)
    for key in ("drop_unknown", "skip_unlabelled", "registered"):
        if getattr(rules, key) != getattr(defaults, key):
            values[key] = getattr(rules, key)
    for camera, marker in zip(("rgb", "ir"), rules.markers, strict=True):
        values[f"{camera}_ending"] = marker.ending or None
        values[f"{camera}_subfolder"] = marker.subfolder or None
    if rules.margin:
        values["margin"] = {"pixels": rules.margin.width, "image_size": list(rules.margin.size)}
    return {key: value for key, value in values.items() if value is not None}
