"""Opening a large data set, scoring many detections, and whole commands."""

import functools
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench import peers
from bench.detector import Problem
from bench.race import OURS, Entry, Options, Race
from ivyolo import evaluate
from ivyolo.data import open_dataset
from ivyolo.imaging.images import write_image
from ivyolo.imaging.video_writer import VideoWriter
from tests.data.support import voc, write

PAIRS = 28_000
# Runs the command line, and then prints its peak memory.
_REPORTING_MEMORY = (
    "import atexit; from ivyolo.cli import main;"
    " atexit.register(lambda: print(open('/proc/self/status').read())); main()"
)


def opening(labels: str) -> Iterator[Race]:
    """With 16 objects a pair, as in DroneVehicle."""
    offsets = range(0, 32, 2)
    if labels == "YOLO":
        names = "visible/0.jpg", "infrared/0.jpg", "labels/0.txt"
        text = "".join(f"0 {0.3 + x / 100:.2f} .5 .25 .125\n" for x in offsets)
    else:
        names = "val/valimg/0.jpg", "val/valimgr/0.jpg", "val/vallabelr/0.xml"
        text = voc(*[("car", x, 8, x + 20, 8, x + 20, 24, x, 24) for x in offsets])
    with tempfile.TemporaryDirectory() as temporary:
        folder = write(Path(temporary), dict(zip(names, (50, 60, text), strict=True)))
        for name in names:
            content = (folder / name).read_bytes()
            for index in range(1, PAIRS):
                (folder / name).with_stem(str(index)).write_bytes(content)

        def call() -> None:
            assert len(open_dataset(folder, "all")) == PAIRS

        yield Race(f"`open_dataset`, {PAIRS:,} pairs, {labels} labels", {OURS: call})


def scoring(options: Options, images: int) -> Iterator[Race]:
    """From the two JSON files to the figures, which must agree."""
    if not peers.optional("pycocotools"):
        return
    from tests.evaluation.support import coco_problem, pycocotools_scores

    labels, results = coco_problem(0, images, detections=300, whole=False)
    write(options.cache, {"labels.json": labels, "coco.json": results})
    labels, results = options.cache / "labels.json", options.cache / "coco.json"
    figures = []

    def note(scores: dict) -> None:
        figures.append(scores["mAP50-95"])
        assert abs(figures[-1] - figures[0]) < 1e-6

    calls = {
        OURS: lambda: note(evaluate(data=labels, detections=results, max_detections=100)),
        "pycocotools": lambda: note(pycocotools_scores(labels, results)),
    }
    yield Race(f"`evaluate`, {images:,} images of 300 detections", calls)


def printing_help() -> Iterator[Race]:
    def call() -> None:
        assert b"predict" in subprocess.check_output([sys.executable, "-m", "ivyolo", "--help"])

    yield Race("`ivyolo --help`", {OURS: call}, rounds=5)


def predicting(options: Options, kind: str, count: int, width: int) -> Iterator[Race]:
    """With pictures, and some twenty boxes in each pair. The scene moves from frame to frame."""
    problem = Problem(options, width=width)
    confidence = problem.scores.flatten().topk(30).values[-1].item()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        problem.checkpoint.save(folder / "net.safetensors")
        command = [sys.executable, "-c", _REPORTING_MEMORY, "predict", folder / "net.safetensors"]
        command += [f"--confidence={confidence}", "--device=cpu", f"--out={folder / 'out'}"]
        for camera in ("visible", "infrared"):
            image = getattr(problem, camera)
            frames = itertools.cycle([np.roll(image, shift, axis=1) for shift in range(32)])
            source = folder / (camera if kind == "folders" else f"{camera}.mkv")
            command.append(f"--{camera}={source}")
            if kind == "folders":
                source.mkdir()
                for index in range(count):
                    write_image(source / f"{index}.jpg", next(frames))
                continue
            with VideoWriter(source, 25) as video:
                for index in range(count):
                    frame = next(frames)
                    video.write(frame if frame.ndim == 3 else np.dstack([frame] * 3), index / 25)
        notes = {}

        def call() -> None:
            printed = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
            assert f"in {count} frames" in printed, printed
            notes[OURS] = f"peak {int(re.search(r'VmHWM:.*?([0-9]+)', printed)[1]) / 1e3:.0f} MB"
            shutil.rmtree(folder / "out")

        row = f"`predict` on {kind}, {count:,} pairs of {width} pixels"
        yield Race(row, {OURS: call}, notes=notes)


def entries(options: Options) -> Iterator[Entry]:
    if options.device.type != "cpu":
        return
    for labels in ("YOLO", "DroneVehicle"):
        yield Entry("commands", f"open {labels}", functools.partial(opening, labels))
    yield Entry("commands", "evaluate", functools.partial(scoring, options, 900))
    yield Entry("commands", "help", printing_help)
    for case in (("folders", 300, 640), ("videos", 300, 640), ("folders", 3000, 160)):
        yield Entry("commands", f"predict {case}", functools.partial(predicting, options, *case))
