"""CVAT's own XML, for images and for video."""

from xml.etree.ElementTree import Element

from ivyolo._support.files import MEGABYTE, AnyPath
from ivyolo.data.formats.annotation import LabelFile, Rows, is_true
from ivyolo.data.formats.voc import parse_xml
from ivyolo.errors import InputError

_MOST_FRAMES = 1_000_000


def read(path: AnyPath) -> LabelFile:
    """The labels of all its images. A video's frames are named as CVAT exports them."""
    root = parse_xml(path, 512 * MEGABYTE)
    images = [_read_image(str(path), image) for image in root.findall("image")]
    if not images:
        images = _read_video(str(path), root)
    if not images:
        raise InputError(f"{path}: not CVAT XML, which holds <image> or <track> elements")
    names = [name.text.strip() for name in root.findall("meta/*/labels/label/name") if name.text]
    return LabelFile(images, list(dict.fromkeys(names)))


def _read_image(path: str, image: Element) -> tuple[str, Rows]:
    name = image.get("name", "").replace("\\", "/")
    rows = Rows(f"{path}, {name}", "cvat", unit="shape")
    rows.set_size(image.get("width"), image.get("height"))
    for place, shape in enumerate(image, 1):
        if shape.tag != "tag":  # a tag describes the whole image
            _add(rows, place, shape.get("label"), shape)
    subset = image.get("subset")  # an export keeps each subset's images in a folder of that name
    return (f"{subset}/{name}" if subset else name), rows


def _read_video(path: str, root: Element) -> list[tuple[str, Rows]]:
    """Tracks are exported with a shape in every frame, so nothing needs interpolating."""
    whole = Rows(path, unit="track")
    frames: dict[int, Rows] = {}
    width = root.findtext("meta//original_size/width")
    height = root.findtext("meta//original_size/height")

    def rows_of_frame(number: int) -> Rows:
        if number not in frames:
            frames[number] = Rows(f"{path}, frame {number}", "cvat", unit="track")
            frames[number].set_size(width, height)
        return frames[number]

    first, last = root.findtext("meta/*/start_frame", ""), root.findtext("meta/*/stop_frame", "")
    if first.isdecimal() and last.isdecimal():
        if int(last) - int(first) >= _MOST_FRAMES:
            raise InputError(f"{path}: more than the limit of {_MOST_FRAMES} frames")
        for number in range(int(first), int(last) + 1):
            rows_of_frame(number)
    for place, track in enumerate(root.findall("track"), 1):
        for shape in track:
            if not is_true(shape.get("outside")):
                number = int(whole.numbers(place, [shape.get("frame")])[0])
                _add(rows_of_frame(number), place, track.get("label"), shape)
    return [(f"frame_{number:06}", rows) for number, rows in sorted(frames.items())]


def _add(rows: Rows, place: int, name: str | None, shape: Element) -> None:
    def values(*keys: str) -> list[float]:
        return rows.numbers(place, [shape.get(key) for key in keys])

    if not name:
        raise InputError(f"{rows.where(place)}: has no label")
    degrees = values("rotation")[0] if shape.get("rotation") else 0
    if shape.tag == "box":
        rows.add_upright(place, name, values("xtl", "ytl", "xbr", "ybr"), degrees=degrees)
    elif shape.tag == "ellipse":
        x, y, rx, ry = values("cx", "cy", "rx", "ry")
        rows.add_upright(place, name, (x - rx, y - ry, x + rx, y + ry), degrees=degrees)
    elif shape.tag == "mask":
        x, y, w, h = values("left", "top", "width", "height")
        rows.add_upright(place, name, (x, y, x + w, y + h))
    elif shape.tag == "polygon":
        fields = shape.get("points", "").replace(";", ",").split(",")
        rows.add_polygon(place, name, rows.numbers(place, fields))
    else:
        rows.boxless.append(place)
