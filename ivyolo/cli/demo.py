"""``ivyolo demo``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ivyolo.cli.options import Device


def demo(
    out: Annotated[Path | None, Option(help="[default: a new folder in runs/]")] = None,
    epochs: int = 40,
    device: Device = "auto",
) -> None:
    """Make paired scenes, train on them, and save pictures of the detections."""
    from ivyolo._support.files import new_folder, require_unused
    from ivyolo._support.text import table
    from ivyolo.cli.demo_scenes import write_scenes
    from ivyolo.evaluation.evaluator import evaluate
    from ivyolo.inference.detector import Detector
    from ivyolo.training.config import TrainConfig
    from ivyolo.training.loop import train

    folder = new_folder("demo") if out is None else require_unused(out)
    config = TrainConfig(
        data=folder / "data",
        out=folder / "run",
        epochs=epochs,
        batch_size=16,
        image_size=160,
        validate_every=5,
        device=device,
    )
    data = write_scenes(folder / "data", train=256, val=64)
    run = train(config)
    detector = Detector.load(run.best, device=device)
    rows: list[list[object]] = [["cameras", "mAP50", "mAP50-95"]]
    for condition in ("pair", "visible-only", "infrared-only"):
        scores = evaluate(detector, data, condition=condition)
        rows.append([condition, scores["mAP50"], scores["mAP50-95"]])
    print(
        f"On scenes that it has not seen (coco protocol, rotated boxes):\n{table(rows)}\n"
        f"Detections: {folder / 'run' / 'detections.jpg'}\nWeights: {run.best}"
    )
