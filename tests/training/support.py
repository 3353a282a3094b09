import numpy as np
import torch

from ivyolo import IVYOLO, ModelConfig
from ivyolo.data import open_dataset
from ivyolo.training import augment
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.loader import TrainSamples
from ivyolo.training.step import TrainStep


def learner_and_plan(data, device="cpu", dtype=torch.float32, **changes):
    dataset, recipe = open_dataset(data), Recipe(**changes)
    pictures = TrainSamples(dataset, 64, budget=0)
    batch = [pictures[index] for index in range(4)]
    plan = augment.plan(batch, pictures.canvas, recipe, dataset.rotated, np.random.default_rng(0))
    model = IVYOLO(ModelConfig(dataset.names, rotated=dataset.rotated))
    return (
        TrainStep(model, recipe, dtype, ProcessGroup(0, 1, torch.device(device))),
        plan,
        pictures.canvas,
    )
