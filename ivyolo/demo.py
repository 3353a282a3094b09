"""The whole path on generated scenes: data, training, scores and pictures."""

from pathlib import Path

from ivyolo.data.scenes import write_scenes
from ivyolo.detector import Detector
from ivyolo.files import new_folder, require_unused
from ivyolo.text import table
from ivyolo.training.config import TrainConfig
from ivyolo.training.loop import train
from ivyolo.validation import evaluate


def run_demo(out: Path | None, epochs: int, device: str) -> str:
    """Returns what to tell the user."""
    folder = new_folder("demo") if out is None else require_unused(out)
    config = TrainConfig(
        *(folder / "data", folder / "run", epochs),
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
    return (
        f"On scenes that it has not seen (coco protocol, rotated boxes):\n{table(rows)}\n"
        f"Detections: {folder / 'run' / 'detections.jpg'}\nWeights: {run.best}"
    )
