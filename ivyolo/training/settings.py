"""The settings in force for a run: those given, and those of its start or of its weights."""

import dataclasses
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ivyolo._support.files import read_json
from ivyolo.errors import InputError
from ivyolo.imaging.registration import as_homography
from ivyolo.model.checkpoint import read_checkpoint
from ivyolo.model.input_settings import ThermalLevels
from ivyolo.training import format_1
from ivyolo.training.config import PRESETS, Recipe, TrainConfig

SETTINGS_FILE = "settings.json"
# These belong to one call and not to the run. The data may have moved: its content must agree.
_OF_THE_CALL = ("data", "out", "resume", "device", "cache_gigabytes", "tensorboard")
# These may be changed on resuming. The thermal levels are compared once the data set is open.
_CHANGEABLE = ("epochs", "patience", "validate_every", "thermal")


def resolve_settings(config: TrainConfig) -> TrainConfig:
    """Fill in what ``config`` leaves out, as :class:`TrainConfig` describes."""
    path = Path(config.out, SETTINGS_FILE)
    if config.resume and path.exists():
        return _resumed(config, path)
    if config.weights is None:
        return config
    start = read_checkpoint(config.weights).fields
    defaults = {"recipe": PRESETS["fine-tune"], "image_size": start["image_size"]}
    settings = defaults | config.given()
    thermal = start["input_settings"].thermal
    if thermal != ThermalLevels():  # otherwise the data set may state its own
        settings["thermal"] = thermal.updated(config.thermal)
    return TrainConfig(**settings)


def settings_to_json(config: TrainConfig) -> dict[str, Any]:
    """The content of ``settings.json``."""
    homography = as_homography(config.homography)
    plain = replace(config, homography=None if homography is None else homography.to_json())
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in dataclasses.asdict(plain).items()
    }


def _resumed(config: TrainConfig, path: Path) -> TrainConfig:
    try:
        values = format_1.migrate_settings(read_json(path))
        values["recipe"] = Recipe(**values["recipe"])
        began = TrainConfig(**values)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: not the settings of a run ({error})") from None

    if "epochs" in config.given() and config.epochs < began.epochs:
        raise InputError(
            f"{path}: the run has {began.epochs} epochs, which can be raised but not cut to"
            f" {config.epochs}"
        )
    changes = {name: getattr(config, name) for name in _OF_THE_CALL}
    for name, value in config.given().items():
        stored = getattr(began, name)
        # A network setting that was left unset is compared with the network, once that is loaded.
        if name in _CHANGEABLE or (stored is None and name in config.network_settings()):
            changes[name] = value
        elif name not in _OF_THE_CALL:
            _require_same(path, name, stored, value)
    return replace(began, **changes)


def _require_same(path: Path, name: str, stored: Any, given: Any) -> None:
    if name == "recipe":
        for field, value in vars(given).items():
            _require_same(path, field, getattr(stored, field), value)
        return
    if name == "homography":
        stored, given = (h and h.tolist() for h in map(as_homography, (stored, given)))
    if name == "weights":
        stored, given = (file and Path(file) for file in (stored, given))
    if stored != given:
        raise InputError(
            f"{path}: the run began with {name} {stored}, so it cannot resume with {given}"
        )
