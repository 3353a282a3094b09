"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ivyolo._support.devices import choose_dtype
from ivyolo._support.prefetch import prefetch
from ivyolo._support.progress import progress_bar
from ivyolo.data.dataset import PairedDataset, report
from ivyolo.data.opening import Collection
from ivyolo.errors import InputError, require_packages
from ivyolo.evaluation import Scores, score
from ivyolo.evaluation.evaluator import detect_all, tabulate
from ivyolo.inference.detector import Detector
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.training import augment, previews
from ivyolo.training.config import TrainConfig
from ivyolo.training.distributed import ProcessGroup, join_process_group
from ivyolo.training.initial_model import first_model
from ivyolo.training.loader import TrainSamples, epoch_order, steps_in_epoch
from ivyolo.training.loss import PARTS
from ivyolo.training.optimizer import schedule
from ivyolo.training.run_folder import Row, RunFolder
from ivyolo.training.step import TrainStep

log = logging.getLogger(__name__)

MOST_FAILURES = 20  # steps in a row whose loss is not finite
_CURVES_EVERY = 60  # seconds


@dataclass(frozen=True)
class Run:
    best: Path  # the epoch with the highest mAP50-95
    last: Path
    history: Sequence[Row]  # a row for each epoch, as in metrics.csv

    def summary(self) -> str:
        scored = [row for row in reversed(self.history) if row["mAP50"] is not None]
        if not scored:
            return f"{self.last}: not scored, as the validation split has no objects"
        best = max(scored, key=lambda row: row["mAP50-95"] or 0)
        return "\n".join(
            f"{path}: epoch {row['epoch']}, mAP50 {row['mAP50']:.1f}, mAP50-95"
            f" {row['mAP50-95']:.1f} (coco protocol)"
            for path, row in ((self.best, best), (self.last, scored[0]))
        )


def train(config: TrainConfig) -> Run:
    """Train IV-YOLO as ``config`` says, or with ``resume`` continue the run in ``config.out``."""
    folder = RunFolder(Path(config.out))
    config = folder.resolve(config)
    if config.tensorboard:
        require_packages("tensorboard")
    with join_process_group(config.device) as group, contextlib.ExitStack() as stack:
        if config.batch_size % (config.accumulate * group.size):
            raise InputError(
                f"batch_size {config.batch_size} must be a multiple of accumulate"
                f" ({config.accumulate}) times the number of processes ({group.size})"
            )
        dtype = choose_dtype(config.precision, group.device, training=True)
        collection = Collection(config.data, config.homography)
        training, validation = collection.split("train"), collection.split("val")
        resumed = Checkpoint.load(folder.last) if config.resume and folder.last.exists() else None
        model = resumed.model if resumed else first_model(config, training)
        with progress_bar("Reading", len(training), group.is_rank_zero) as advance:
            images = TrainSamples(
                training, config.image_size, config.cache_gigabytes * 2**30, advance
            )
        if (
            min(images.canvas) * max(images.canvas) * config.batch_size
            <= 32**2 * config.accumulate * group.size
        ):
            raise InputError("batch norm needs more than one image of 32 pixels; raise either size")
        validation.examples(1)  # cameras that do not line up are refused now, not an epoch on
        train_step = TrainStep(model, config.recipe, dtype, group)
        history: list[Row] = []
        if resumed:
            train_step.optimizer.restore(resumed.training_state)
            history = resumed.progress["history"]

        group.gather(None)  # all have looked at the folder before the leader writes to it
        board = None
        if group.is_rank_zero:
            stack.enter_context(folder.claim(config, {"train": training, "val": validation}))
            board = stack.enter_context(_tensorboard(config))
            report(list(dict.fromkeys((*training.skipped, *images.skipped, *validation.skipped))))
            log.info(
                "Training on %d pairs (%s) and validating on %d; %s boxes; %s in %s",
                *(len(images), training.origin, len(validation)),
                *("rotated" if training.rotated else "upright", group.device, dtype),
            )
            first = next(_plans(images, config, training.rotated, group, epoch=0))[0]
            previews.save_batch(folder.path / "batch.jpg", first, images.canvas, training.names)
        if config.deterministic:  # cuDNN's fastest algorithms add in no fixed order
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True))

        curves_due = time.monotonic() + _CURVES_EVERY
        for epoch in range(len(history), config.epochs):
            started = time.monotonic()
            row = _train_epoch(train_step, images, config, group, epoch)
            scores = None
            if (epoch + 1) % config.validate_every == 0 or epoch + 1 == config.epochs:
                first_time = all(earlier["mAP50"] is None for earlier in history)
                scores = _validate(train_step, validation, config, group, first_time)
            row |= {name: scores[name] if scores else None for name in ("mAP50", "mAP50-95")}
            row["images"] = scores.images if scores else None
            history.append(row | {"seconds": round(time.monotonic() - started, 2)})
            if group.is_rank_zero:
                _save_epoch(folder, train_step, config, history, validated=scores is not None)
                _announce(history[-1], config.epochs, board)
                if time.monotonic() > curves_due:
                    folder.write_curves(history)
                    curves_due = time.monotonic() + _CURVES_EVERY

        if group.is_rank_zero:
            folder.write_metrics(history)
            folder.write_curves(history)
            detector = Detector.load(folder.best, device=group.device)
            previews.save_detections(folder.path / "detections.jpg", detector, validation)
    return Run(folder.best, folder.last, history)


def _plans(
    images: TrainSamples, config: TrainConfig, rotated: bool, group: ProcessGroup, epoch: int
) -> Iterator[list[augment.Plan]]:
    """This process's passes of each step. They depend on the seed, the epoch and the step alone."""
    recipe = config.recipe
    if epoch >= config.epochs - min(recipe.plain_epochs, config.epochs // 4):
        recipe = replace(recipe, mosaic=0)
    order = epoch_order(len(images), config.batch_size, config.seed, epoch)
    passes = order.reshape(len(order), group.size, config.accumulate, -1)[:, group.rank]

    def plan_step(step: int) -> list[augment.Plan]:
        random = np.random.default_rng((config.seed, epoch, step, group.rank, 1))
        batches = ([images[position] for position in own] for own in passes[step])
        plans = [augment.plan(own, images.canvas, recipe, rotated, random) for own in batches]
        return [plan.pinned() for plan in plans] if group.device.type == "cuda" else plans

    return prefetch(plan_step, range(len(order)), depth=min(torch.get_num_threads(), 8))


def _train_epoch(
    train_step: TrainStep,
    images: TrainSamples,
    config: TrainConfig,
    group: ProcessGroup,
    epoch: int,
) -> Row:
    steps = steps_in_epoch(len(images), config.batch_size)
    plans = _plans(images, config, train_step.model.config.rotated, group, epoch)
    losses = []
    with progress_bar(f"Epoch {epoch + 1}/{config.epochs}", steps, group.is_rank_zero) as advance:
        for step, own in enumerate(plans):
            rate, momentum = schedule(config.recipe, epoch * steps + step, steps, config.epochs)
            losses.append(train_step.step(own, images.canvas, rate, momentum))
            if (step + 1) % MOST_FAILURES == 0 or step + 1 == steps:
                failures = int(train_step.optimizer.failures)  # the only wait for the device
                if failures >= min(MOST_FAILURES, steps * config.epochs):
                    raise FloatingPointError(
                        f"the loss was not finite for {failures} steps in a row, in epoch"
                        f" {epoch + 1}. Those steps changed nothing; try a lower learning_rate or"
                        " float32"
                    )
            advance()
    means = torch.stack(losses).nanmean(0).tolist()
    by_part = {
        f"{p}_loss": v if np.isfinite(v) else None for p, v in zip(PARTS, means, strict=True)
    }
    return {"epoch": epoch + 1, "learning_rate": rate, **by_part}


def _validate(
    train_step: TrainStep,
    dataset: PairedDataset,
    config: TrainConfig,
    group: ProcessGroup,
    first_time: bool,
) -> Scores:
    """As ``evaluate`` would score the saved weights on this device."""
    detector = Detector(train_step.average, config.image_size, group.device)
    shares = group.gather(detect_all(detector, dataset, share=(group.rank, group.size)))
    if first_time and group.is_rank_zero:
        report([item for _, skipped in shares for item in skipped])
    outcomes = [outcome for own, _ in shares for outcome in own]
    return score(*tabulate(dataset, outcomes, detector.names))


def _save_epoch(
    folder: RunFolder,
    train_step: TrainStep,
    config: TrainConfig,
    history: list[Row],
    validated: bool,
) -> None:
    """``last`` goes after ``best``: a run that dies between them does this epoch again."""
    checkpoint = Checkpoint(train_step.average, config.image_size, {"history": history})
    if validated and (history[-1]["mAP50-95"] or 0) >= max(row["mAP50-95"] or 0 for row in history):
        checkpoint.save(folder.best)
    replace(checkpoint, training_state=train_step.optimizer.state()).save(folder.last)
    folder.write_metrics(history)


def _announce(row: Row, epochs: int, board: Any) -> None:
    figures = {name: value for name, value in row.items() if value is not None and name != "epoch"}
    said = "  ".join(
        f"{name} {figures[name]:.3g}" for name in figures if name not in ("learning_rate", "images")
    )
    log.info("Epoch %d/%d  %s", row["epoch"], epochs, said)
    for name, value in figures.items() if board else ():
        board.add_scalar(name, value, row["epoch"])


@contextlib.contextmanager
def _tensorboard(config: TrainConfig) -> Iterator[Any]:
    if not config.tensorboard:
        yield None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(Path(config.out, "tensorboard"))) as writer:
        yield writer
