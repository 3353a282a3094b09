"""The chart of accuracy against time, for trained weights at each precision."""

import functools
from dataclasses import replace

import numpy as np

from bench import race
from bench.detector import precisions
from bench.pages import DOCS, markdown_table, rewrite
from bench.race import Options, Race
from bench.report import figure
from ivyolo import Detector, evaluate
from ivyolo._support.charts import chart
from ivyolo.data import open_dataset
from ivyolo.inference.calibration import calibrate
from ivyolo.model.checkpoint import Checkpoint

_MARKERS = {"float32": "s", "bfloat16": "o", "int8": "^"}


def measure(options: Options, write: bool) -> None:
    """Scores are on the validation split, and times are on its first pair."""
    training, validation = (open_dataset(options.data, split) for split in ("train", "val"))
    sample = validation[0]
    scores, calls = {}, {}
    for path in options.weights:
        checkpoint = Checkpoint.load(path)
        ranges = calibrate(checkpoint.model, training, checkpoint.image_size)
        config = checkpoint.model.config
        network = "pretrained" if config.backbone else f"scale {config.scale}"
        for precision in precisions():
            detector = Detector(
                replace(checkpoint, activation_ranges=ranges), None, "cpu", precision
            )
            scores[network, precision] = evaluate(detector, validation)
            calls[network, precision] = functools.partial(detector, sample.visible, sample.infrared)
    rounds = race.run(Race("", calls), options)
    milliseconds = {key: 1e3 * np.median(seconds) for key, seconds in rounds.items()}
    networks = list(dict.fromkeys(network for network, _ in scores))

    def cell(key: tuple[str, str]) -> str:
        found = scores[key]
        return f"{found['mAP50']:.1f} / {found['mAP50-95']:.1f} in {figure(milliseconds[key])} ms"

    rows = ([network, *(cell((network, p)) for p in precisions())] for network in networks)
    table = markdown_table(["mAP50 / mAP50-95", *precisions()], rows)
    print(f"\n{table}")
    if not write:
        return
    rewrite("benchmarks", "tradeoff", table)
    with chart(DOCS / "tradeoff.png", size=(6.5, 3.6)) as (axes,):
        for network in networks:
            times = [milliseconds[network, precision] for precision in precisions()]
            figures = [scores[network, precision]["mAP50"] for precision in precisions()]
            (path,) = axes.plot(times, figures, label=network)
            for precision, x, y in zip(precisions(), times, figures, strict=True):
                axes.plot(x, y, _MARKERS[precision], color=path.get_color())
        for precision in precisions():
            axes.plot([], [], _MARKERS[precision], color="grey", label=precision)
        axes.set(xscale="log", xlabel="ms for a pair, arrays to boxes", ylabel="mAP50")
        axes.set_xticks([2, 3, 5, 10, 20], ["2", "3", "5", "10", "20"])
        axes.minorticks_off()
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
