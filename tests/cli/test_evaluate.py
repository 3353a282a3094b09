import json

from typer.testing import CliRunner

from ivyolo import Detector, evaluate
from ivyolo.cli import app


def test_options_reach_the_library(trained, scenes):
    options = (
        "--json --subset val0001 --subset val001[01] --classes car,truck --cameras infrared"
        " --tile-size 64 --class-agnostic --iou 0.6 --black-hot --protocol dota --precision float32"
    )
    arguments = ["eval", str(scenes), "--weights", str(trained.last), *options.split()]
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    expected = evaluate(
        Detector.load(trained.last, precision="float32"),
        scenes,
        subset=["val0001", "val001[01]"],
        classes=["car", "truck"],
        cameras="infrared",
        tile=64,
        class_agnostic=True,
        iou=0.6,
        thermal={"black_hot": True},
        protocol="dota",
    )
    assert expected.images == 3
    assert json.loads(printed) == expected.as_dict()
