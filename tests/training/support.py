import numpy as np
import torch

from ivyolo import IVYOLO, ModelConfig
from ivyolo.data import open_dataset
from ivyolo.training import augment
from ivyolo.training.config import Recipe
from ivyolo.training.learner import Learner
from ivyolo.training.loader import Pictures
from ivyolo.training.team import Team


def learner_and_plan(data, device="cpu", dtype=torch.float32, **changes):
    dataset, recipe = open_dataset(data), Recipe(**changes)
    pictures = Pictures(dataset, 64, budget=0)
    batch = [pictures[index] for index in range(4)]
    plan = augment.plan(batch, pictures.canvas, recipe, dataset.rotated, np.random.default_rng(0))
    model = IVYOLO(ModelConfig(dataset.names, rotated=dataset.rotated))
    return Learner(model, recipe, dtype, Team(0, 1, torch.device(device))), plan, pictures.canvas
