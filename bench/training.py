"""A training step and the loader, at scale n with rotated boxes."""

import functools
from collections.abc import Callable, Iterator

import cv2
import numpy as np
import torch
from torch import Tensor

from bench import peers
from bench.race import OURS, Entry, Options, Race, threads
from ivyolo._support.devices import choose_dtype
from ivyolo.cli.demo_scenes import write_scenes
from ivyolo.data import PairedDataset, open_dataset
from ivyolo.training.augment import Augmenter
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.graphed_step import GraphedStep
from ivyolo.training.optimizer import MOMENTUM
from ivyolo.training.render import RawBatch, render
from ivyolo.training.samples import TrainSamples
from ivyolo.training.step import TrainStep


def scenes(options: Options) -> PairedDataset:
    """16 generated pairs of 640 x 512, as JPEG files like those of the public data sets."""
    folder = options.cache / "scenes"
    if not folder.exists():
        write_scenes(folder, 1, 16, (640, 512))
        for path in list(folder.rglob("*.png")):
            cv2.imwrite(path.with_suffix(".jpg"), cv2.imread(path, cv2.IMREAD_UNCHANGED))
            path.unlink()
    return open_dataset(folder / "data.yaml")


def batch_of(samples: TrainSamples, size: int, device: torch.device) -> RawBatch:
    chosen = [samples[index % len(samples)] for index in range(size)]
    return Augmenter.for_samples(samples, Recipe(), device)(chosen, np.random.default_rng(0))


def ultralytics_step(
    images: Tensor, raw: RawBatch, device: torch.device, dtype: torch.dtype
) -> Callable[[], Tensor]:
    """Its network, loss, optimizer and EMA, on a batch that is ready on the device."""
    model = peers.yolo("yolov8n-obb", images.cpu()).train()
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    ema = peers.optional("ultralytics").utils.torch_utils.ModelEMA(model)
    real = (raw.boxes[..., 2] > 0) & (raw.labels >= 0)
    height, width = images.shape[2:]
    batch = {
        "img": images.contiguous(memory_format=torch.channels_last),
        "batch_idx": real.nonzero()[:, 0].float(),
        "cls": raw.labels[real, None].float(),
        "bboxes": raw.boxes[real] / torch.tensor([width, height, width, height, 1]),
    }
    batch = {name: tensor.to(device) for name, tensor in batch.items()}

    def step() -> Tensor:
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            loss = model(batch)[0].sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        ema.update(model)
        return loss

    return step


def steps(options: Options, precision: str, image_size: int, batch_size: int) -> Iterator[Race]:
    """Ours includes moving the batch to the device and augmenting it there."""
    device, dtype = options.device, choose_dtype(precision, options.device, training=True)
    samples = TrainSamples(scenes(options), image_size, cache_bytes=10**9)
    raw = batch_of(samples, batch_size, device)
    images = render(raw, samples.canvas).float()
    step = TrainStep(peers.ours(images[:2]), Recipe(), dtype, ProcessGroup(0, 1, device))
    step = GraphedStep(step) if device.type == "cuda" else step
    calls = {OURS: functools.partial(step, [raw], samples.canvas, 1e-3, MOMENTUM)}
    if not options.quick and peers.optional("ultralytics"):
        calls["Ultralytics"] = ultralytics_step(images, raw, device, dtype)
    for call in calls.values():
        assert all(call().isfinite().all() for _ in range(2))
    width, height = samples.canvas
    name = str(dtype).removeprefix("torch.")
    yield Race(f"step: {batch_size} pairs of {width} x {height}, {name}", calls, rounds=7)


def loader(options: Options, cached: bool) -> Iterator[Race]:
    """The host's share of a step: all but moving the pixels, which the device does."""
    samples = TrainSamples(scenes(options), 640, cache_bytes=10**9 * cached)
    call = functools.partial(batch_of, samples, 32, options.device)
    assert render(call(), samples.canvas).shape == (32, 4, 512, 640)
    source = "the cache" if cached else "JPEG files"
    with threads(1):
        yield Race(f"loader, one thread: 32 pairs of 640 x 512 from {source}", {OURS: call})


def entries(options: Options) -> Iterator[Entry]:
    if options.device.type == "cuda":
        cases = [("auto", 640, 32), ("float16", 640, 32)]
    elif options.quick:
        cases = [("auto", 96, 2)]
    else:
        cases = [("auto", 320, 16), ("auto", 640, 8), ("float32", 320, 16)]
    for index, case in enumerate(cases):
        races = functools.partial(steps, options, *case)
        yield Entry("training", f"step {case}", races, headline=index == 0)
    for cached in (True, False):
        yield Entry("training", "loader", functools.partial(loader, options, cached))
