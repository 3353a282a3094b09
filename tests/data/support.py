import json
import zlib

import cv2
import numpy as np


def write(root, files):
    """A number is an 80 x 64 image of that level, an array an image, a dict JSON, and text text."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            content = np.full((64, 80), content, np.uint8)
        if isinstance(content, np.ndarray):
            content = cv2.imencode(path.suffix.lower(), content)[1].tobytes()
        elif isinstance(content, dict | list):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def voc(*objects, size=None):
    """Each object is a name and four edges, eight polygon coordinates, or nothing."""
    parts = [f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""]
    for name, *values in objects:
        shape, tags = "bndbox", ("xmin", "ymin", "xmax", "ymax")
        if len(values) == 8:
            shape, tags = "polygon", [f"{axis}{n}" for n in "1234" for axis in "xy"]
        fields = "".join(
            f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, values, strict=False)
        )
        parts.append(
            f"<object><name>{name}</name>{f'<{shape}>{fields}</{shape}>' * bool(values)}</object>"
        )
    return f"<annotation>{''.join(parts)}</annotation>"


def coco(file_name, categories, *annotations):
    return {
        "images": [{"id": 7, "file_name": file_name, "width": 80, "height": 64}],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
        "annotations": [
            {"image_id": 7, "category_id": number, "bbox": box} for number, box in annotations
        ],
    }


ROW = "0 0.25 0.25 0.25 0.25\n"  # as a box in an 80 x 64 image: BOX
BOX = [20, 16, 20, 16, 0]


def pairs(names, visible="visible/{}.png", infrared="infrared/{}.png", labels="labels/{}.txt"):
    """Files for ``write``. Each frame has one box, and images that differ from all the others."""
    files = {}
    for name in names:
        for place in filter(None, (visible, infrared)):
            seed = zlib.crc32(place.format(name).encode())
            files[place.format(name)] = np.full((64, 80), 99, np.uint8)
            files[place.format(name)][0, :4] = list(seed.to_bytes(4))
        if labels:
            files[labels.format(name)] = ROW
    return files


def frame_names(dataset):
    return [frame.name for frame in dataset.frames]


def left_out(dataset):
    return [item.kind for item in dataset.skipped]
