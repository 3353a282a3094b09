"""The training loop."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ivyolo._support.devices import choose_dtype
from ivyolo._support.float32 import exact_float32
from ivyolo._support.progress import progress_bar
from ivyolo.data.dataset import report
from ivyolo.errors import InputError, require_packages
from ivyolo.evaluation.evaluator import score_detector
from ivyolo.inference.detector import Detector
from ivyolo.model import IVYOLO
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.network import OwnModel
from ivyolo.ops import tuning
from ivyolo.training import format_1, previews
from ivyolo.training.config import TrainConfig
from ivyolo.training.distributed import ProcessGroup, join_process_group
from ivyolo.training.graphed_step import GraphedStep
from ivyolo.training.history import Row, Run, epochs_done, epochs_without_gain
from ivyolo.training.loader import Loader
from ivyolo.training.objective import ExtraLoss
from ivyolo.training.preparation import RunData, parameters_to_freeze, prepare_run
from ivyolo.training.recorder import Recorder
from ivyolo.training.run_folder import RunFolder
from ivyolo.training.schedule import peak_rate, schedule
from ivyolo.training.settings import resolve_settings
from ivyolo.training.step import TrainStep

log = logging.getLogger(__name__)

MOST_FAILURES = 20  # steps in a row whose loss is not finite


def train(
    config: TrainConfig,
    model: OwnModel | None = None,
    *,
    extra_loss: ExtraLoss | None = None,
    on_epoch: Callable[[Row, IVYOLO], bool | None] | None = None,
) -> Run:
    """Train as ``config`` says, or with ``resume`` continue the run in ``config.out``.

    Args:
        model: Your own network, or a function that builds it from a ``ModelConfig``. It is trained
            in place, and ends with the weights of ``last``.
        extra_loss: Is given each ``ForwardPass``, and returns a number that is added to the loss.
            If it is a module, its own parameters are trained too.
        on_epoch: Is called on rank 0 after each epoch has been saved, with the epoch's figures and
            the EMA network. If it returns True, the run stops.
    """
    folder = RunFolder(Path(config.out))
    folder.require_usable(config.resume)
    config = resolve_settings(config)
    if config.tensorboard:
        require_packages("tensorboard")

    with join_process_group(config.device) as group, contextlib.ExitStack() as stack:
        if config.batch_size % (config.accumulate * group.size):
            raise InputError(
                f"batch_size {config.batch_size} must be a multiple of accumulate"
                f" ({config.accumulate}) times the number of processes ({group.size})"
            )
        dtype = choose_dtype(config.precision, group.device, training=True)
        data, checkpoint = prepare_run(config, folder, group, model)
        network, history = checkpoint.model, checkpoint.progress["history"]
        for parameter in parameters_to_freeze(network, config.freeze):
            parameter.requires_grad_(False)
            stack.callback(parameter.requires_grad_, True)

        runs_users_code = model is not None or extra_loss is not None
        step = TrainStep(
            network,
            config.recipe,
            dtype,
            group,
            extra_loss,
            pretrained=network.pretrained_parameters() if config.weights is None else (),
            runs_users_code=runs_users_code,
        )
        if history:
            _resume(step, checkpoint, config)
        # A graph would not run the user's Python again, and DDP's buckets are not captured.
        graphable = group.device.type == "cuda" and group.size == 1 and not runs_users_code
        take_step = GraphedStep(step) if graphable else step
        loader = Loader(data.samples, config, group)

        stack.enter_context(_torch_modes(config, group.device, dtype))
        choices = stack.enter_context(tuning.recording(folder.read_environment().get("choices")))
        group.barrier()  # every process has looked at the folder before rank 0 writes to it
        recorder = Recorder(folder, config, data, step, choices)
        if group.is_rank_zero:
            stack.enter_context(recorder.started(replace(checkpoint, model=step.ema.network())))
            previews.save_batch(folder.path / "batch.jpg", loader)

        starts_trained = config.weights is not None or isinstance(model, IVYOLO)
        first_epoch = 0 if starts_trained and not history else epochs_done(history) + 1
        for epoch in range(first_epoch, config.epochs + 1):
            if config.patience and epochs_without_gain(history) >= config.patience:
                log.info("Stopping, as the score has not risen for %d epochs", config.patience)
                break
            started = time.monotonic()
            row = _train_epoch(step, take_step, loader, config, epoch, history)
            checkpoint = replace(checkpoint, model=step.ema.network(), activation_ranges={})
            row |= {"mAP50": None, "mAP50-95": None, "images": None}
            if epoch % config.validate_every == 0 or epoch == config.epochs:
                row |= _validate(checkpoint, data, config, group)
            history.append(row | {"seconds": round(time.monotonic() - started, 2)})

            stop = False
            if group.is_rank_zero:
                recorder.save_epoch(replace(checkpoint, training_state=step.state()))
                if on_epoch is not None:
                    stop = on_epoch(dict(history[-1]), checkpoint.model) is True
            if group.gather(stop)[0]:
                break

        network.load_state_dict(step.ema.network().state_dict())
        network.eval()
        if group.is_rank_zero:
            recorder.finish(history)
        best_row = group.gather(folder.best_row)[0]
    return Run(folder.best, folder.last, history, best_row["epoch"])


def _resume(step: TrainStep, last: Checkpoint, config: TrainConfig) -> None:
    had_extra_loss = "extra_loss" in last.progress["history"][-1]
    if had_extra_loss != (step.objective.extra_loss is not None):
        raise InputError(
            f"{config.out}: the run began {'with' if had_extra_loss else 'without'} an extra_loss,"
            " and must resume as it began"
        )
    state = format_1.migrate_state(last.training_state, last.model, config.recipe)
    step.load_state(state, averaged=last.model)


def _train_epoch(
    step: TrainStep,
    take_step: TrainStep | GraphedStep,
    loader: Loader,
    config: TrainConfig,
    epoch: int,
    history: Sequence[Row],
) -> Row:
    """Epochs count from 1. Epoch 0 trains nothing, and exists to score the starting weights."""
    loss_names = [f"{name}_loss" for name in step.objective.loss_names]
    if epoch == 0:
        return {"epoch": 0, "learning_rate": None} | dict.fromkeys(loss_names)
    group, steps = step.group, loader.steps_per_epoch
    peak = peak_rate(config.recipe, history)
    if config.recipe.learning_rate is None and epoch == 1 and group.is_rank_zero:
        log.info("The learning rate is %.2g, to suit the score of the starting weights", peak)
    _seed_torch(group, config.seed, epoch)
    losses = []
    with progress_bar(f"Epoch {epoch}/{config.epochs}", steps, group.is_rank_zero) as advance:
        for index, batches in enumerate(loader.epoch(epoch - 1)):
            share, momentum = schedule(
                config.recipe, (epoch - 1) * steps + index, steps, config.epochs
            )
            losses.append(take_step(batches, loader.samples.canvas, peak * share, momentum))
            if (index + 1) % MOST_FAILURES == 0 or index + 1 == steps:
                failures = int(step.failures)  # the only wait for the device
                if failures >= min(MOST_FAILURES, steps * config.epochs):
                    raise FloatingPointError(
                        f"the loss was not finite for {failures} steps in a row, in epoch {epoch}."
                        " Those steps changed nothing; try a lower learning_rate or float32"
                    )
            advance()
    row: Row = {"epoch": epoch, "learning_rate": peak * share}
    for name, mean in zip(loss_names, torch.stack(losses).nanmean(0).tolist(), strict=True):
        row[name] = mean if math.isfinite(mean) else None
    return row


def _validate(
    checkpoint: Checkpoint, data: RunData, config: TrainConfig, group: ProcessGroup
) -> dict[str, Any]:
    """As ``evaluate`` would score the saved weights on this device."""
    detector = Detector(checkpoint, config.image_size, group.device)
    scores, skipped = score_detector(
        detector,
        data.validation,
        share=(group.rank, group.size),
        gather=group.gather,
        tile=config.tile,
    )
    is_first = all(row["images"] is None for row in checkpoint.progress["history"])
    if is_first and group.is_rank_zero:
        report(skipped)
    return {"mAP50": scores["mAP50"], "mAP50-95": scores["mAP50-95"], "images": scores.images}


def _seed_torch(group: ProcessGroup, seed: int, epoch: int) -> None:
    """For dropout and the like in the network, so that each epoch repeats when it is resumed."""
    own_seed = int(np.random.SeedSequence((seed, epoch, group.rank)).generate_state(1)[0])
    torch.default_generator.manual_seed(own_seed)
    if group.device.type == "cuda":
        torch.cuda.manual_seed(own_seed)


@contextlib.contextmanager
def _torch_modes(config: TrainConfig, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Set torch's global modes as ``config`` asks. They and its generators are restored after."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if device.type == "cuda" and dtype == torch.float32:
            stack.enter_context(exact_float32())
        if config.deterministic:  # cuDNN's fastest algorithms add in no fixed order
            for flag, value in (("deterministic", True), ("benchmark", False)):
                stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
                setattr(cudnn, flag, value)
        yield
