"""The command line. Each command imports what it needs, so ``--help`` does not wait for torch."""

import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ivyolo.errors import InputError

app = typer.Typer(
    help="Detect objects in pairs of visible and infrared images.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Data = Annotated[Path, Argument(help="A data set's folder or YAML file.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, mps.")]
Precision = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
ImageSize = Annotated[int | None, Option(help="The long side in pixels. [default: as trained]")]
Iou = Annotated[float | None, Option(help="The IoU above which NMS drops a box. [default: 0.5]")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Homography = Annotated[
    str | None,
    Option(help="Visible pixels to infrared ones: nine numbers, or a file from `register`."),
]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="[default: a new folder in runs/]")] = None,
    epochs: int = 40,
    device: Device = "auto",
) -> None:
    """Make paired scenes, train on them, and save pictures of the detections."""
    from ivyolo.demo import run_demo

    print(run_demo(out, epochs, device))


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="A new folder for the run.")],
    epochs: int = 300,
    batch_size: Annotated[int, Option(help="Images to a step, over all processes.")] = 32,
    accumulate: Annotated[int, Option(help="Divide each step into this many passes.")] = 1,
    image_size: Annotated[int, Option(help="The long side in pixels.")] = 640,
    seed: int = 0,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    weights: Annotated[Path | None, Option(help="A checkpoint to fine-tune.")] = None,
    preset: Annotated[str, Option(help="The recipe: default or paper.")] = "default",
    changes: Annotated[
        list[str] | None, Option("--set", help="Change the recipe, as in box_loss=piou2.")
    ] = None,
    scale: Annotated[str, Option(help="n, s or m.")] = "n",
    bi_fusion: bool = True,
    shuffle_spp: bool = True,
    p2: bool = True,
    cameras: Annotated[str, Option(help="both, visible or infrared.")] = "both",
    homography: Homography = None,
    validate_every: Annotated[int, Option(help="In epochs.")] = 1,
    cache_gigabytes: Annotated[float, Option(help="Memory for decoded images.")] = 4.0,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log there.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Train IV-YOLO. Writes best.safetensors and last.safetensors."""
    options = {k: v for k, v in locals().items() if k not in ("preset", "changes")}
    from ivyolo.training import loop
    from ivyolo.training.config import PRESETS, TrainConfig

    if preset not in PRESETS:
        raise InputError(f"preset must be {' or '.join(PRESETS)}, not {preset!r}")
    recipe = PRESETS[preset].changed(dict(text.partition("=")[::2] for text in changes or ()))
    run = loop.train(TrainConfig(**options, recipe=recipe))
    if os.environ.get("RANK", "0") == "0":
        print(run.summary())


@app.command("eval")
def evaluate(
    data: Annotated[Path, Argument(help="A data set, or with --detections its labels alone.")],
    weights: Annotated[Path | None, Option(help="A checkpoint or an ONNX file.")] = None,
    detections: Annotated[Path | None, Option(help="A COCO, DOTA or KAIST result file.")] = None,
    protocol: Annotated[str, Option(help="coco, dota, probiou or kaist.")] = "coco",
    split: Annotated[str, Option(help="train, val, test or all.")] = "val",
    condition: Annotated[
        str, Option(help="pair, infrared-only, visible-only, or shifted (by 4 pixels).")
    ] = "pair",
    max_detections: Annotated[
        int | None, Option(help="For a class in an image. [default: 100 for coco, else none]")
    ] = None,
    out: Annotated[Path | None, Option(help="A new folder for curves and confusions.")] = None,
    save: Annotated[
        list[str] | None, Option(help="Also write the detections there: coco, dota or kaist.")
    ] = None,
    as_json: Json = False,
    iou: Iou = None,
    image_size: ImageSize = None,
    homography: Homography = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Score weights, or any detector's result file."""
    from ivyolo import validation
    from ivyolo.detector import Detector

    scores = validation.evaluate(
        weights and Detector.load(weights, image_size, device, precision),
        data,
        **_given(detections=detections, max_detections=max_detections, out=out, save=save),
        **_given(protocol=protocol, split=split, condition=condition, iou=iou),
        homography=homography,
    )
    print(json.dumps(scores.as_dict(), indent=1) if as_json else scores)


@app.command()
def predict(
    weights: Annotated[Path, Argument(help="A checkpoint or an ONNX file.")],
    out: Annotated[Path, Option(help="A new folder for the results.")],
    visible: Annotated[str | None, Option(help="An image, folder, video, camera or URL.")] = None,
    infrared: Annotated[str | None, Option(help="The same for the other camera.")] = None,
    offset: Annotated[
        float, Option(help="Seconds by which events come later in the infrared video.")
    ] = 0,
    save: Annotated[list[str] | None, Option(help="Also write yolo, coco or dota files.")] = None,
    pictures: Annotated[bool, Option(help="Write both views with their boxes.")] = True,
    confidence: Annotated[float | None, Option(help="[default: 0.25]")] = None,
    iou: Iou = None,
    max_detections: Annotated[int | None, Option(help="[default: 300]")] = None,
    image_size: ImageSize = None,
    homography: Homography = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Detect in images, folders, videos or live cameras. Writes a JSON line for each frame."""
    from ivyolo.detector import Detector
    from ivyolo.prediction import write_predictions

    detector = Detector.load(weights, image_size, device, precision)
    settings = _given(confidence=confidence, iou=iou, max_detections=max_detections)
    stream = detector.stream(visible, infrared, offset, homography=homography, **settings)
    frames, objects = write_predictions(stream, out, save or (), pictures)
    print(f"{objects} objects in {frames} frames; results are in {out}")


@app.command()
def export(
    weights: Annotated[Path, Argument(help="A checkpoint.")],
    out: Annotated[Path, Option(help="A new .onnx file.")],
) -> None:
    """Write the network as ONNX, for any batch and image size."""
    from ivyolo.export import export_onnx

    export_onnx(weights, out)
    print(f"Wrote {out}")


@app.command("check-data")
def check_data(
    data: Data,
    out: Annotated[
        Path | None, Option(help="A new folder for the sheet. [default: one in runs/]")
    ] = None,
    as_json: Json = False,
    homography: Homography = None,
) -> None:
    """Report what a data set holds and what is wrong with it, and draw some of its pairs."""
    from ivyolo import inspection

    report = inspection.check_data(data, out, homography)
    print(json.dumps(report, indent=1) if as_json else inspection.as_text(report))


@app.command()
def register(
    points: Annotated[Path, Argument(help="A row for each point: visible x y, infrared x y.")],
    out: Annotated[Path | None, Option(help="A new YAML file for the homography.")] = None,
) -> None:
    """Fit the homography between two cameras to four or more matching points."""
    from ivyolo.data.registration import fit_homography
    from ivyolo.files import require_unused, write_bytes

    matrix, errors = fit_homography(points)
    text = (
        f"# Visible to infrared, from {len(errors)} points. In infrared pixels they are off by"
        f" {errors.mean():.2f} on average, and point {errors.argmax() + 1} by {errors.max():.2f}.\n"
        f"homography: {matrix.tolist()}\n"
    )
    if out:
        write_bytes(require_unused(out), text.encode())
    print(text, end="")


@app.command()
def doctor() -> None:
    """Say what is built, and run every kernel against its reference on this machine."""
    from ivyolo.doctor import examine

    raise typer.Exit(0 if examine() else 1)


class _Messages(logging.Handler):
    """Prints to whatever standard error is now, which a progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    from ivyolo.allocator import keep_freed_memory

    keep_freed_memory()
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # our own messages say more
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that open files are finished
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("ivyolo")
    logger.addHandler(_Messages())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="ivyolo")
    except (InputError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
