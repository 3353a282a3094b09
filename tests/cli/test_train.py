"""The settings that ``ivyolo train`` arrives at. tests/training has the runs themselves."""

from dataclasses import replace
from unittest import mock

import pytest
from typer.testing import CliRunner

from ivyolo import InputError, TrainConfig
from ivyolo._support.files import write_json
from ivyolo.cli import app
from ivyolo.model.config import RECOMMENDED_BACKBONE
from ivyolo.training.config import PRESETS
from ivyolo.training.settings import resolve_settings, settings_to_json


def settings_of(out, *options):
    with mock.patch("ivyolo.training.loop.train") as train:
        arguments = ["train", "data", "--out", str(out), *map(str, options)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return resolve_settings(train.call_args.args[0])


def test_the_defaults_are_the_librarys(tmp_path):
    config = settings_of(tmp_path)
    assert config == TrainConfig(config.data, tmp_path)
    config = settings_of(tmp_path, "--pretrained", "--no-p2", "--freeze", "neck", "--black-hot")
    assert config.network_settings() == {"backbone": RECOMMENDED_BACKBONE, "p2": False}
    assert (config.freeze, config.thermal) == (("neck",), {"black_hot": True})


def test_fine_tuning_has_defaults_of_its_own(trained, tmp_path):
    config = settings_of(tmp_path, "--weights", trained.last, "--set", "flip=0")
    assert (config.recipe, config.image_size) == (replace(PRESETS["fine-tune"], flip=0), 96)
    options = "--weights", trained.last, "--preset", "default", "--image-size", 640
    config = settings_of(tmp_path, *options)
    assert (config.recipe, config.image_size) == (PRESETS["default"], 640)


def test_on_resuming_an_option_at_its_default_counts(tmp_path):
    began = settings_of(tmp_path, "--epochs", 5, "--seed", 3, "--preset", "paper")
    write_json(tmp_path / "settings.json", settings_to_json(began))
    assert settings_of(tmp_path, "--resume", "--set", "hold=0") == replace(began, resume=True)
    assert settings_of(tmp_path, "--resume", "--epochs", 300).epochs == 300
    for options in (("--seed", 0), ("--preset", "default"), ("--set", "learning_rate=0.014")):
        with pytest.raises(InputError, match="the run began with"):
            settings_of(tmp_path, "--resume", *options)
