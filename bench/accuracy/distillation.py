"""An extra loss that teaches the backbone DINOv2's features (Oquab et al. 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.training.objective import ForwardPass

TEACHER = "vit_small_patch14_dinov2.lvd142m"
_PATCH = 14


class Distillation(nn.Module):
    """The cosine distance from the fused P4 and P5 maps, of ``widths``, to the teacher's tokens.

    The teacher is downloaded. It reads the visible image, or the infrared one where that is blank.
    """

    def __init__(self, widths: Sequence[int], gain: float = 2.0) -> None:
        import timm

        super().__init__()
        teacher = timm.create_model(TEACHER, pretrained=True, dynamic_img_size=True)
        self._teacher = (teacher.eval(),)  # in a tuple, so that it is neither trained nor saved
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(teacher.pretrained_cfg[name]).view(3, 1, 1))
        self.projections = nn.ModuleList(nn.Conv2d(w, teacher.embed_dim, 1) for w in widths)
        self._gain = gain
        self._maps: list[Tensor] | None = None

    def forward(self, batch: ForwardPass) -> Tensor:
        if self._maps is None:  # the first step; later ones leave their maps through the hook
            self._teacher[0].to(batch.visible.device, batch.visible.dtype)
            batch.model.backbone.register_forward_hook(self._keep)
            batch.model.backbone(batch.visible, batch.infrared)
        maps, self._maps = self._maps, []
        tokens = self._tokens(batch, maps[0].shape[2:])
        distances = []
        for project, x in zip(self.projections, maps, strict=True):
            wanted = functional.adaptive_avg_pool2d(tokens, x.shape[2:])
            distances.append(1 - functional.cosine_similarity(project(x).float(), wanted).mean())
        return self._gain * sum(distances)

    def _keep(self, backbone: nn.Module, images: object, maps: list[Tensor]) -> None:
        self._maps = maps[-2:]

    @torch.no_grad()
    def _tokens(self, batch: ForwardPass, grid: Sequence[int]) -> Tensor:
        is_blank = batch.visible.float().std((1, 2, 3), keepdim=True) < 0.02
        images = (batch.infrared.where(is_blank, batch.visible) - self.mean) / self.std
        images = functional.interpolate(images, [side * _PATCH for side in grid], mode="bilinear")
        return self._teacher[0].forward_intermediates(images, 1, norm=True)[1][0].float()
