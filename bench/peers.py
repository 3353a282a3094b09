"""Untrained networks to time, ours and Ultralytics'."""

import torch

from ivyolo import IVYOLO, ModelConfig

NAMES = ["car", "truck", "bus", "van", "freight car"]


@torch.no_grad()
def settled(model, *inputs):
    """With the statistics of ``inputs``, so that its activations and scores are spread as usual."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum, norm.usual_momentum = 1.0, norm.momentum
    model.train()(*inputs)
    for norm in norms:
        norm.momentum = norm.usual_momentum
    return model.eval()


def ours(images):
    return settled(IVYOLO(ModelConfig(NAMES, rotated=True)), images[:, :3], images[:, 3:])


def yolov8n_obb(ultralytics, images):
    """For as many channels as ``images`` has."""
    model = ultralytics.nn.tasks.OBBModel("yolov8n-obb.yaml", images.shape[1], len(NAMES), False)
    model.args = ultralytics.cfg.get_cfg()
    return settled(model, images)
