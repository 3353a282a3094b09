"""Copying a checkpoint's weights into a network with other classes, boxes or cameras."""

import torch
from torch import Tensor

from ivyolo.data.dataset import class_key
from ivyolo.errors import InputError
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.model.checkpoint import StoredCheckpoint

_NEW_BIN_HANDICAP = 4.0  # how far the logit of a new DFL bin starts below the last old one's


@torch.no_grad()
def transfer(source: StoredCheckpoint, target: IVYOLO) -> str:
    """Copy all that carries over from ``source`` into ``target``, and say what that was."""
    old, new = source.config, target.config
    old_rows = {class_key(name): row for row, name in enumerate(old.names)}
    rows = {
        row: old_rows[class_key(name)]
        for row, name in enumerate(new.names)
        if class_key(name) in old_rows
    }

    not_copied = set()
    state = target.state_dict()
    for name, tensor in state.items():
        stored = source.weights.get(name, source.weights.get(_branch_name(name, old, new)))
        path = name.split(".")
        output = path[2] if path[0] == "heads" and len(path) == 4 else None
        if stored is None:
            not_copied.add(name)
        elif output == "classes" and stored.shape[1:] == tensor.shape[1:]:
            tensor[list(rows)] = stored[list(rows.values())].to(tensor)
        elif output == "box" and stored.shape[1:] == tensor.shape[1:]:
            _copy_box_output(stored.to(tensor), tensor, old, new)
        elif stored.shape == tensor.shape:
            tensor.copy_(stored)
        elif name.endswith(".stem.conv.weight") and len(stored) == len(tensor):
            # From the other camera. A grey image gets the same response as before.
            tensor.copy_(stored.float().sum(1, keepdim=True) / tensor.shape[1])
        else:
            not_copied.add(name)
    if len(not_copied) > len(state) / 2:
        raise InputError(
            "most of the weights do not fit the model; were they trained with another?"
        )
    return _describe(old, new, rows, not_copied)


def _branch_name(name: str, old: ModelConfig, new: ModelConfig) -> str:
    """The source's name for a tensor of a branch, where one network has one camera and one both.

    One camera's branch starts both branches of a pair, since its features suit the other camera
    better than random ones do.
    """
    if old.cameras == "both":
        return name.replace("backbone.branch.", f"backbone.{new.cameras}.")
    for camera in ("visible", "infrared"):
        name = name.replace(f"backbone.{camera}.", "backbone.branch.")
    return name


def _copy_box_output(stored: Tensor, tensor: Tensor, old: ModelConfig, new: ModelConfig) -> None:
    """Copy the weight or bias of a head's last box layer: four sides of bins, then the angle."""
    old_sides = stored[: 4 * old.bins].unflatten(0, (4, old.bins))
    new_sides = tensor[: 4 * new.bins].unflatten(0, (4, new.bins))
    shared = min(old.bins, new.bins)
    new_sides[:, :shared] = old_sides[:, :shared]
    # New bins start as unlikely copies of the last one, so that boxes stay as they were.
    new_sides[:, shared:] = old_sides[:, -1:]
    if tensor.dim() == 1:
        new_sides[:, shared:] -= _NEW_BIN_HANDICAP
    if old.rotated and new.rotated:
        tensor[-1] = stored[-1]


def _describe(
    old: ModelConfig, new: ModelConfig, rows: dict[int, int], not_copied: set[str]
) -> str:
    text = "the backbone, the neck and the heads"
    if rows:
        text += f", with the classes {', '.join(new.names[row] for row in rows)}"
    if new_classes := [name for row, name in enumerate(new.names) if row not in rows]:
        text += f"; new classes: {', '.join(new_classes)}"
    if old.rotated != new.rotated:
        text += "; the angle output is " + ("new" if new.rotated else "dropped")
    if old.cameras != new.cameras:
        text += f"; cameras change from {old.cameras} to {new.cameras}"
    elif old.cameras != "both":
        text += f"; it reads the {old.cameras} camera alone, unless cameras is set to both"
    if not_copied:
        parts = sorted({".".join(name.split(".")[:2]) for name in not_copied})
        text += f"; new weights in {', '.join(parts)}"
    return text
