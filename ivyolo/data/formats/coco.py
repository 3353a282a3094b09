"""COCO JSON, and the dialects of KAIST, HIT-UAV and CVAT."""

import math
from typing import Any

from ivyolo._support.files import AnyPath, read_json
from ivyolo.data.formats.annotation import Kind, LabelFile, Rows, bounds_of, is_true
from ivyolo.errors import InputError

HIT_UAV_CLASSES = ("Person", "Car", "Bicycle", "OtherVehicle", "DontCare")
_XYWH_MODE = 1  # detectron2's number for COCO's own form of bbox


def read(path: AnyPath) -> LabelFile:
    """The labels of all its images, in the order of their ids."""
    content = read_json(path)
    try:
        return _parse(str(path), content)
    except KeyError as error:
        raise InputError(f"{path}: not a COCO label file; an entry lacks {error}") from None
    except (TypeError, AttributeError):
        raise InputError(
            f"{path}: not a COCO label file, which holds images, annotations and categories"
        ) from None


def _by_id(path: str, content: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    """A list's entries by their ids as text, in order."""
    entries: dict[str, dict[str, Any]] = {}
    for entry in sorted(content[key], key=lambda e: (isinstance(e["id"], str), e["id"])):
        if entries.setdefault(str(entry["id"]), entry) != entry:
            raise InputError(f"{path}: two {key} have the id {entry['id']}")
    return entries


def _parse(path: str, content: dict[str, Any]) -> LabelFile:
    categories = {}
    for key, category in _by_id(path, content, "categories").items():
        categories[key] = "" if category["name"] is None else str(category["name"]).strip()
        if not categories[key]:
            raise InputError(f"{path}: category {key} has no name")
    is_kaist = any("im_name" in image for image in content["images"])
    is_hit_uav = tuple(categories.values()) == HIT_UAV_CLASSES
    images: dict[str, tuple[str, Rows]] = {}
    for key, image in _by_id(path, content, "images").items():
        name = image.get("file_name") or image.get("filename") or image.get("im_name") or key
        rows = Rows(path, "coco", unit="annotation", image_id=image["id"])
        rows.set_size(image.get("width"), image.get("height"))
        images[key] = str(name).replace("\\", "/"), rows

    entries = content["annotation" if "annotation" in content else "annotations"]
    for place, entry in enumerate(entries, 1):
        for key, known in (("image_id", images), ("category_id", categories)):
            if str(entry[key]) not in known:
                raise InputError(f"{path}, annotation {place}: {key} {entry[key]} is not listed")
        _, rows = images[str(entry["image_id"])]
        if is_hit_uav and len(entry["bbox"]) == 5:
            entry["rbox"] = entry["bbox"]
        kind = _kind(entry, is_kaist, is_hit_uav)
        _add(rows, place, categories[str(entry["category_id"])], entry, kind)
    names = list(dict.fromkeys(categories.values()))
    return LabelFile(list(images.values()), names, categories, is_kaist)


def _kind(entry: dict[str, Any], is_kaist: bool, is_hit_uav: bool) -> Kind:
    """pycocotools reads only ``iscrowd``. Other flags count in dialects that use them."""
    reads_ignore = is_kaist or "occlusion" in entry
    if is_true(entry.get("iscrowd")) or (reads_ignore and is_true(entry.get("ignore"))):
        return Kind.REGION
    return Kind.DIFFICULT if is_hit_uav and is_true(entry.get("difficult")) else Kind.OBJECT


def _add(rows: Rows, place: int, name: str, entry: dict[str, Any], kind: Kind) -> None:
    if entry.get("rbox"):
        if len(entry["rbox"]) != 5:
            raise InputError(f"{rows.where(place)}: an rbox is cx, cy, w, h and radians")
        rows.add_rotated(place, name, rows.numbers(place, entry["rbox"]), kind)
        return

    outline = _outline(rows, place, entry)
    if entry.get("bbox"):
        edges = _edges(rows, place, entry)
    elif outline:
        edges = bounds_of(outline)
    else:
        rows.boxless.append(place)
        return
    if is_true(entry.get("angle")) or is_true(entry.get("rotation")) or is_true(entry.get("theta")):
        rows.unknown_angle = place
    attributes = entry.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    degrees, occlusion = rows.numbers(place, [rotation or 0, entry.get("occlusion") or 0])
    area = entry["area"] if isinstance(entry.get("area"), int | float) else math.nan
    rows.add_upright(place, name, edges, kind, degrees=degrees, occlusion=occlusion, area=area)
    if outline and not degrees:
        rows.set_outline(outline)


def _edges(rows: Rows, place: int, entry: dict[str, Any]) -> tuple[float, float, float, float]:
    if len(entry["bbox"]) != 4 or entry.get("bbox_mode", _XYWH_MODE) != _XYWH_MODE:
        raise InputError(
            f"{rows.where(place)}: bbox is x, y, w, h, and a rotated box is an rbox of cx, cy, w, h"
            " and radians"
        )
    x, y, w, h = rows.numbers(place, entry["bbox"])
    return x, y, x + w, y + h


def _outline(rows: Rows, place: int, entry: dict[str, Any]) -> list[float]:
    """The points of all the polygons of its segmentation. A run-length mask has none."""
    polygons = entry.get("segmentation")
    if not polygons or not isinstance(polygons, list) or isinstance(polygons[0], dict):
        return []
    if not isinstance(polygons[0], list):
        polygons = [polygons]
    whole = [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
    return rows.numbers(place, [value for polygon in whole for value in polygon])
