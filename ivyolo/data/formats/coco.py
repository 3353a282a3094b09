"""COCO JSON, and KAIST's dialect of it."""

import math
from typing import Any, NamedTuple

import torch

from ivyolo import boxes
from ivyolo._support.files import AnyPath, read_json
from ivyolo._support.rows import numbers
from ivyolo.data.formats.annotation import Kind, Rows
from ivyolo.errors import InputError


class CocoFile(NamedTuple):
    images: list[tuple[str, Rows]]  # each file name with its labels, in the order of the ids
    categories: dict[str, str]  # id, as text, to name
    is_kaist: bool


def read(path: AnyPath) -> CocoFile:
    content = read_json(path)
    try:
        return _parse(str(path), content)
    except KeyError as error:
        raise InputError(f"{path}: not a COCO label file; an entry lacks {error}") from None
    except (TypeError, AttributeError):
        raise InputError(
            f"{path}: not a COCO label file, which holds images, annotations and categories"
        ) from None


def _by_id(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: (isinstance(entry["id"], str), entry["id"]))


def _parse(path: str, content: dict[str, Any]) -> CocoFile:
    categories = {str(entry["id"]): str(entry["name"]) for entry in _by_id(content["categories"])}
    is_kaist = any("im_name" in image for image in content["images"])
    images: dict[str, tuple[str, Rows]] = {}
    for image in _by_id(content["images"]):
        if str(image["id"]) in images:
            raise InputError(f"{path}: two images have the id {image['id']}")
        size = (image["width"], image["height"]) if "width" in image else None
        name = str(image.get("file_name") or image.get("im_name") or image["id"])
        rows = Rows(path, size=size, image_id=image["id"], unit="annotation")
        images[str(image["id"])] = name.replace("\\", "/"), rows

    for place, entry in enumerate(content.get("annotations", ()), 1):
        for key, known in (("image_id", images), ("category_id", categories)):
            if str(entry[key]) not in known:
                raise InputError(f"{path}, annotation {place}: {key} {entry[key]} is not listed")
        # pycocotools reads only iscrowd, whatever `ignore` says; KAIST's tools read `ignore`.
        region = entry.get("iscrowd") or (
            (is_kaist or "occlusion" in entry) and entry.get("ignore")
        )
        rows = images[str(entry["image_id"])][1]
        _add(rows, place, categories[str(entry["category_id"])], entry, bool(region))
    return CocoFile(list(images.values()), categories, is_kaist)


def _add(rows: Rows, place: int, name: str, entry: dict[str, Any], region: bool) -> None:
    kind = Kind.REGION if region else Kind.OBJECT
    key, length = ("rbox", 5) if "rbox" in entry else ("bbox", 4)
    if len(entry[key]) != length:
        raise InputError(
            f"{rows.where(place)}: bbox is x, y, w, h, and a rotated box is an rbox of cx, cy, w, h"
            " and radians"
        )
    values = numbers(entry[key], rows.path, place, rows.unit)
    if key == "rbox":
        corners = boxes.to_corners(torch.tensor(values, dtype=torch.float64))
        rows.add_corners(place, name, corners.flatten().tolist(), kind)
        return
    x, y, w, h = values
    (occlusion,) = numbers([entry.get("occlusion") or "0"], rows.path, place, rows.unit)
    area = entry["area"] if isinstance(entry.get("area"), int | float) else math.nan
    rows.add_upright(place, name, (x, y, x + w, y + h), kind, occlusion, area)
