import numpy as np
import torch

from ivyolo import IVYOLO, ModelConfig, TrainConfig
from ivyolo.data import open_dataset
from ivyolo.model.checkpoint import read_checkpoint
from ivyolo.training.augment import Augmenter
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.samples import TrainSamples
from ivyolo.training.step import TrainStep

NARROW = {"scale": "narrow", "shuffle_spp": False, "p2": False}  # see conftest.py


def quick_config(data, out, **changes):
    settings = {"epochs": 2, "batch_size": 4, "image_size": 64, "device": "cpu"}
    return TrainConfig(data, out, **settings | NARROW | changes)


def step_and_batch(data, device="cpu", dtype=torch.float32, **network):
    """A TrainStep, a RawBatch of four images for it (pinned for CUDA), and their canvas."""
    dataset, recipe, device = open_dataset(data), Recipe(), torch.device(device)
    samples = TrainSamples(dataset, 64, cache_bytes=0)
    augment = Augmenter.for_samples(samples, recipe, device)
    batch = augment([samples[index % len(samples)] for index in range(4)], np.random.default_rng(0))
    model = IVYOLO(ModelConfig(dataset.names, rotated=dataset.rotated, **network))
    return TrainStep(model, recipe, dtype, ProcessGroup(0, 1, device)), batch, samples.canvas


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_checkpoints(path, other_path):
    a, b = read_checkpoint(path), read_checkpoint(other_path)
    assert_equal((a.weights, a.fields["training_state"]), (b.weights, b.fields["training_state"]))


def stop_after(epoch):
    return lambda row, network: row["epoch"] == epoch
