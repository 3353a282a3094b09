"""Bi-Fusion with a learnt alignment, and a measure of how far a trained one is from a sum."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo import IVYOLO
from ivyolo.data import open_dataset
from ivyolo.ops import BiFusion, Conv


class AlignedBiFusion(nn.Module):
    """Bi-Fusion after moving the infrared map by offsets that are predicted from both maps."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.compare = Conv(2 * channels, 16, 3)
        self.offsets = nn.Conv2d(16, 2, 3, padding=1)
        self.fuse = BiFusion(channels)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        height, width = infrared.shape[2:]
        dx, dy = self.offsets(self.compare(visible, infrared)).float().tanh().unbind(1)
        x = torch.arange(width, device=dx.device) + 0.5 + dx
        y = torch.arange(height, device=dx.device)[:, None] + 0.5 + dy
        grid = torch.stack((2 * x / width - 1, 2 * y / height - 1), dim=-1)
        moved = functional.grid_sample(infrared.float(), grid, align_corners=False)
        return self.fuse(visible, moved.to(infrared.dtype, memory_format=torch.channels_last))


@torch.no_grad()
def explained_by_sum(weights: Path, data: Path) -> list[float]:
    """At P2 to P5, the percentage of the fused map's variance that a linear map of ``visible +
    infrared`` explains. It is fitted on half the positions of 48 pairs, and scored on the rest."""
    model = IVYOLO.load(weights)
    sums = {block: [] for block in model.backbone.fusions}
    outputs = {block: [] for block in model.backbone.fusions}

    def record(block: nn.Module, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        step = max(1, output[0, 0].numel() // 320)  # at most 320 positions of a map
        sums[block].append((inputs[0] + inputs[1])[0].flatten(1).T[::step])
        outputs[block].append(output[0].flatten(1).T[::step])

    for block in model.backbone.fusions:
        block.register_forward_hook(record)
    dataset = open_dataset(data, "val")
    for index in range(len(dataset))[:96:2]:
        sample = dataset[index]
        visible = torch.tensor(sample.visible).permute(2, 0, 1)[None] / 255
        infrared = torch.tensor(sample.infrared)[None, None] / 255
        model.backbone(
            functional.interpolate(visible, (256, 320), mode="area"),
            functional.interpolate(infrared, (256, 320), mode="area"),
        )

    percentages = []
    for block in model.backbone.fusions:
        x = functional.pad(torch.cat(sums[block]).double(), (0, 1), value=1)
        y = torch.cat(outputs[block]).double()
        errors = x[1::2] @ torch.linalg.lstsq(x[::2], y[::2]).solution - y[1::2]
        unexplained = errors.square().sum() / (y[1::2] - y.mean(0)).square().sum()
        percentages.append(100 * (1 - unexplained.item()))
    return percentages
