"""A data set's conventions: those of its layout, with its list of classes and its YAML keys."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ivyolo.data.classes import read_class_list
from ivyolo.data.dataset import Margin, class_key
from ivyolo.data.description import Conventions, Description
from ivyolo.data.folders import find, one_of
from ivyolo.data.layouts import HIT_UAV
from ivyolo.data.pairing import Marker
from ivyolo.data.yaml_file import YamlFile
from ivyolo.errors import InputError


def with_names(description: Description, file: YamlFile) -> Description:
    """Take the classes from the YAML file, or else from a list among the labels."""
    rules = description.conventions
    if "names" in file:
        names, path = file.names(), file.path
    elif rules.names and rules is not HIT_UAV:  # whose YOLO exports number it in several ways
        return replace(description, names_from=description.title)
    elif listed := _class_list(description):
        names, path = listed
    else:
        return description

    # A class that the user lists is kept, even if its public data set is usually read without it.
    keys = set(map(class_key, names)) - set(map(class_key, Conventions().ignore))
    rules = replace(
        rules,
        names=names,
        aliases={name: to for name, to in rules.aliases.items() if class_key(name) not in keys},
        ignore=[name for name in rules.ignore if class_key(name) not in keys],
        drop=[name for name in rules.drop if class_key(name) not in keys],
    )
    return replace(description, conventions=rules, names_from=path.name)


def _class_list(description: Description) -> tuple[list[str], Path] | None:
    """The classes and the file that names them, from the labels' folders up to the data set's."""
    root = description.root
    lists: dict[Path, list[str]] = {}
    for labels in dict.fromkeys(source.labels for source in description.sources() if source.labels):
        above = [folder for folder in labels.parents if folder.is_relative_to(root)]
        for folder in dict.fromkeys([labels, labels.parent, *above, root]):
            for path in find(folder, "classes.txt") + find(folder, "obj.names"):
                lists[path] = read_class_list(path)
            # Each of two Roboflow exports has a YAML file of its own.
            for path in find(folder, "data.yaml") if folder in above[:-1] else []:
                if "names" in (export := YamlFile.read(path)):
                    lists[path] = export.names()
    if not any(lists.values()):
        return None
    # labelImg adds classes to a folder's list as it meets them, so one list may begin another.
    longest = max(lists, key=lambda path: len(lists[path]))
    differing = [path for path, names in lists.items() if names != lists[longest][: len(names)]]
    one_of([longest, *differing], root, "the list of classes", "names")
    return lists[longest], longest


def with_keys(rules: Conventions, file: YamlFile) -> Conventions:
    """Apply the keys that say what labels mean, and how the cameras' files are told apart."""
    changes: dict[str, Any] = {key: file.texts(key) for key in ("ignore", "drop") if key in file}
    for key in ("rotated", "registered", "drop_unknown", "skip_unlabelled"):
        if key in file:
            changes[key] = file.flag(key)
    if "aliases" in file:
        changes["aliases"] = _aliases(file)
    if "margin" in file:
        changes["margin"] = _margin(file)
    visible, infrared = (
        Marker(
            ending=file.text(f"{camera}_ending") or marker.ending,
            subfolder=file.text(f"{camera}_subfolder") or marker.subfolder,
        )
        for camera, marker in zip(("rgb", "ir"), rules.markers, strict=True)
    )
    return replace(
        rules,
        label_format=file.label_format() or rules.label_format,
        stated_size=file.choice("stated_size", ("scale", "ignore")),
        markers=(visible, infrared),
        **changes,
    )


def _aliases(file: YamlFile) -> dict[str, str]:
    aliases = file.values["aliases"]
    if not isinstance(aliases, dict) or not all(n and isinstance(n, str) for n in aliases.values()):
        raise InputError(f"{file.path}: aliases must be like {{lorry: truck, bike: bicycle}}")
    return aliases


def _margin(file: YamlFile) -> Margin:
    values = file.values["margin"]
    try:
        width, height = map(int, values["image_size"])
        margin = Margin((width, height), int(values["pixels"]))
        if margin.width >= 0 and min(margin.inner_size) > 0:
            return margin
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{file.path}: margin must be like {{pixels: 100, image_size: [840, 712]}}")
