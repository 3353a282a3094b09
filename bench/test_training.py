"""A training step and the loader, at scale n with rotated boxes."""

import numpy as np
import pytest
import torch

from bench import peers
from ivyolo import ops
from ivyolo._support.devices import choose_dtype
from ivyolo.cli.demo_scenes import write_scenes
from ivyolo.data import open_dataset
from ivyolo.training.augment import Augmenter
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.graphed_step import GraphedStep
from ivyolo.training.render import render
from ivyolo.training.samples import TrainSamples
from ivyolo.training.step import TrainStep

BATCH = 16


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(write_scenes(tmp_path_factory.mktemp("scenes"), 1, BATCH, (640, 512)))


def pictures_for(dataset, device, budget=1e9):
    return TrainSamples(dataset, 320 if device.type == "cpu" else 640, budget)


def planned(pictures, device):
    batch = [pictures[index] for index in range(BATCH)]
    return Augmenter.for_samples(pictures, Recipe(), device)(batch, np.random.default_rng(0))


def ultralytics_step(ultralytics, images, plan, device, dtype):
    """Its network, loss, optimizer and average, on a batch that is ready on the device."""
    model = peers.yolov8n_obb(ultralytics, images.cpu()).train()
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    average = ultralytics.utils.torch_utils.ModelEMA(model)
    real = (plan.boxes[..., 2] > 0) & (plan.labels >= 0)
    height, width = images.shape[2:]
    batch = {
        "img": images.contiguous(memory_format=torch.channels_last),
        "batch_idx": real.nonzero()[:, 0].float(),
        "cls": plan.labels[real, None].float(),
        "bboxes": plan.boxes[real] / torch.tensor([width, height, width, height, 1]),
    }
    batch = {name: tensor.to(device) for name, tensor in batch.items()}

    def step():
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            loss = model(batch)[0].sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        average.update(model)
        return loss

    return step


@pytest.mark.parametrize("contender", ["ivyolo", "float32 reference", "Ultralytics"])
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_step(precision, contender, dataset, device, race, request):
    """Ours includes moving the batch to the device and augmenting it there."""
    pictures = pictures_for(dataset, device)
    plan, dtype = planned(pictures, device), choose_dtype(precision, device, training=True)
    images, (width, height) = render(plan, pictures.canvas), pictures.canvas
    row = f"step: {BATCH} pairs of {width} x {height}, {str(dtype).removeprefix('torch.')}"
    if contender == "Ultralytics":
        step = ultralytics_step(request.getfixturevalue("ultralytics"), images, plan, device, dtype)
    else:
        own_dtype = dtype if contender == "ivyolo" else torch.float32
        train_step = TrainStep(peers.ours(images), Recipe(), own_dtype, ProcessGroup(0, 1, device))
        if device.type == "cuda" and contender == "ivyolo":
            train_step = GraphedStep(train_step)

        def step():
            return train_step([plan], pictures.canvas, 1e-3, 0.9)

    with ops.use_backend("fused" if contender == "ivyolo" else "reference"):
        assert step().isfinite().all()
        race("training", row, contender, step, budget=3)


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "decoding"])
def test_loader(cached, dataset, device, race):
    pictures = pictures_for(dataset, device, budget=1e9 * cached)

    def call():
        return render(planned(pictures, device).to(device), pictures.canvas)

    assert call().shape == (BATCH, 4, *pictures.canvas[::-1])
    source = "the cache" if cached else "PNG files on one thread"
    race("training", f"loader: {BATCH} pairs from {source}", "ivyolo", call, budget=1)
