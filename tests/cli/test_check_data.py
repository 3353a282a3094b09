import json

import yaml
from typer import Typer
from typer.testing import CliRunner

from ivyolo.cli.check_data import check_data
from ivyolo.data import open_dataset
from ivyolo.imaging import drawing
from tests.data.support import ROW, pairs, voc, write


def run(*arguments):
    app = Typer()
    app.command()(check_data)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_it_prints_a_description_that_opens_and_reports_what_is_wrong(tmp_path):
    files = pairs(["train/a", "train/b", "val/c", "val/d"]) | {"classes.txt": "car\nvan"}
    files |= {f"{c}/val/d.png": files[f"{c}/train/a.png"] for c in ("visible", "infrared")}
    files |= {"labels/train/b.txt": ROW * 2, "visible/val/lone.png": 0}
    files |= pairs(["val/e"], labels=None)
    files["labels/val/e.xml"] = voc(("van", 100, 80, 140, 120), size=(160, 128))
    root = write(tmp_path / "data", files)

    text = run(root, "--out", tmp_path / "out")
    description = run(root, "--yaml")
    assert next(yaml.safe_load_all(text)) == yaml.safe_load(description)
    assert (tmp_path / "out/data.yaml").read_text() == description
    assert open_dataset(tmp_path / "out/data.yaml").fingerprint == open_dataset(root).fingerprint
    for line in ("train: 2 pairs", "repeated label: 1", "no infrared partner: 1", "Adjusted: 1"):
        assert line in text
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert [list(paths) for paths in report["in_two_splits"]] == [["train", "val"]]
    assert report["splits"]["val"]["classes"]["van"]["median"] == 20


def test_one_cameras_sheet_names_its_files(tmp_path, monkeypatch):
    sheet, titles = drawing.sheet, []

    def watched(pictures, **options):
        titles.extend(options["titles"])
        return sheet(pictures, **options)

    monkeypatch.setattr(drawing, "sheet", watched)
    root = write(tmp_path / "data", pairs(["val/a", "val/b"], "images/{}.png", None))
    report = json.loads(run(root, "--cameras", "infrared", "--json", "--out", tmp_path / "out"))
    assert (report["splits"]["val"]["cameras"], titles) == (
        "infrared",
        ["val: a.png", "val: b.png"],
    )
    assert (tmp_path / "out/sheet.jpg").stat().st_size > 0
