import os
import resource

import numpy as np
import pytest
import torch

from ivyolo import TrainConfig
from ivyolo._support.resources import free_memory_per_process
from ivyolo.data import open_dataset
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.loader import Loader
from ivyolo.training.samples import TrainSamples
from ivyolo.training.sampling import epoch_order, repeat_factors


def test_an_epoch_shows_every_sample():
    order = epoch_order(np.ones(10), 4, seed=1, epoch=0)
    assert (order.shape, set(order.ravel())) == ((3, 4), set(range(10)))
    assert not np.array_equal(order, epoch_order(np.ones(10), 4, seed=1, epoch=1))


def test_a_rare_class_comes_up_more_often():
    labels = [np.array([0, 2])] * 4 + [np.array([0, 0, -1])] * 95 + [np.array([], int)]
    factors = repeat_factors(labels, threshold=0.36)
    np.testing.assert_allclose(factors, [3] * 4 + [1] * 96)  # sqrt(0.36 / 0.04)
    assert (repeat_factors(labels, threshold=0) == 1).all()
    counts = np.bincount(np.ravel([epoch_order(factors, 10, 0, epoch) for epoch in range(200)]))
    np.testing.assert_allclose(counts / 200, factors * 100 / 108, rtol=0.08)


@pytest.mark.parametrize("tile", [False, True])
def test_the_cache_keeps_to_its_budget_and_changes_nothing(scenes, tile):
    dataset = open_dataset(scenes)
    cached = TrainSamples(dataset, 48, 1e9, tile)
    samples = TrainSamples(dataset, 48, 3.5 * cached[0].pixels.nbytes, tile)
    assert samples.canvas == ((64, 64) if tile else (64, 32))
    assert sum(samples[i].pixels is samples[i].pixels for i in range(len(samples))) == 3
    np.testing.assert_equal(list(samples), list(cached))


def test_tiles_are_pieces_of_the_frame_with_their_boxes(scenes):
    dataset = open_dataset(scenes)
    frame, tiles = dataset[0], TrainSamples(dataset, 64, 1e9, tile=True)
    assert (len(tiles), tiles.source_size) == (2 * len(dataset), (64, 64))
    pixels = np.dstack((frame.visible, frame.infrared)).transpose(2, 0, 1)
    learnt = []
    for tile, left in ((tiles[0], 0), (tiles[1], 32)):
        np.testing.assert_equal(tile.pixels, pixels[..., left : left + 64])
        learnt += (tile.boxes[tile.labels >= 0] + (left, 0, 0, 0, 0)).tolist()
    distances = torch.cdist(frame.boxes.double(), torch.tensor(learnt).double())
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 1e-3


def test_threads_and_cache_follow_the_machine_under_torchrun(tiny, monkeypatch):
    alone = free_memory_per_process()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    samples, group = (
        TrainSamples(open_dataset(tiny), 64, 0),
        ProcessGroup(0, 4, torch.device("cuda")),
    )
    assert Loader(samples, TrainConfig(tiny, "out"), group).workers == 7
    assert 0 < free_memory_per_process() < alone / 3
    if os.path.exists("/proc/meminfo"):  # noqa: PTH110
        monkeypatch.setattr(resource, "getrlimit", lambda _: (2**20, 2**20))
        assert free_memory_per_process() == 0
