"""Writes unfinished_run.tar.xz. Run it with commit 4b265d7 installed, in an empty folder.

The archive holds a data set, a run on it that died in its second epoch of three, and a summary of
each weight after one more step of that commit's optimizer. A narrow network keeps it small.
"""

import copy
import json
import tarfile
from pathlib import Path

import torch
from ivyolo.checkpoint import Checkpoint
from ivyolo.data.scenes import write_scenes

from ivyolo import TrainConfig, train
from ivyolo.model import config
from ivyolo.training import loop
from ivyolo.training.config import Recipe
from ivyolo.training.optimizer import Optimizer


def die(*arguments):
    raise KeyboardInterrupt


config.SCALES["narrow"] = type(config.SCALES["n"])((12, 12, 12, 12, 16), (1, 1, 1, 1), 1, 6)
data = write_scenes(Path("data"), train=8, val=2, size=(64, 48))
loop._announce = die  # which follows the saving of an epoch
network = {"scale": "narrow", "shuffle_spp": False, "p2": False, "cameras": "infrared"}
try:
    train(TrainConfig(data, "run", 3, 4, image_size=64, precision="float32", **network))
except KeyboardInterrupt:
    Path("run/batch.jpg").unlink()
    Path("run/best.safetensors").unlink()

last = Checkpoint.load("run/last.safetensors")
model = last.model.to(memory_format=torch.channels_last)
optimizer = Optimizer(model, copy.deepcopy(model), Recipe(), torch.float32)
optimizer.restore(last.training_state)
for parameter in model.parameters():
    parameter.grad = torch.arange(parameter.numel()).square().sin().view(parameter.shape) * 1e-3
optimizer.step(torch.zeros(()), 0.01, 0.9)
sums = {
    name: (tensor.flatten() * torch.arange(tensor.numel()).cos()).sum().item()
    for name, tensor in model.state_dict().items()
}
Path("next_step.json").write_text(json.dumps(sums))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


with tarfile.open(Path(__file__).with_name("unfinished_run.tar.xz"), "w:xz") as archive:
    for name in ("data", "run", "next_step.json"):
        archive.add(name, filter=without_owner)
