"""The Detector's whole path, from camera images to boxes, in operations that export to ONNX."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo import boxes as geometry
from ivyolo.errors import InputError
from ivyolo.imaging.images import Size
from ivyolo.imaging.preparation import BLANK
from ivyolo.imaging.registration import ASPECT_TOLERANCE, prefilter_size
from ivyolo.imaging.thermal_reference import to_levels
from ivyolo.inference.engine import Limits, Output, select
from ivyolo.inference.pairs import undo_registration, undo_resize
from ivyolo.inference.weights_info import WeightsInfo
from ivyolo.model.input_settings import MULTIPLE

# The name of the node that refuses such a pair, which a runtime shows in its error.
UNEQUAL_VIEWS = "visible_and_infrared_differ_in_aspect__export_with_a_homography"


class EndToEnd(nn.Module):
    """Preparation, ``network``, NMS and the way back to source pixels, for one pair.

    ``network`` maps two prepared batches to every anchor's boxes and scores. The inputs are uint8
    ``visible`` ``[H, W, 3]`` and ``infrared`` ``[h, w]``, which is raw unless it is uint8. A
    one-camera network takes its own camera alone. The outputs are ``boxes`` ``[K, 5]``, ``scores``
    and ``labels``, as in :class:`Detections`.
    """

    def __init__(self, network: nn.Module, info: WeightsInfo, limits: Limits) -> None:
        super().__init__()
        self.network = network
        self.info = info
        self.limits = limits
        self.homography = None if info.cameras == "infrared" else info.input_settings.homography
        if self.homography and not (self.homography.visible_size and self.homography.infrared_size):
            raise InputError(
                "an end-to-end file needs the image sizes that its homography is for; give"
                " --homography a file from `ivyolo register`"
            )

    def forward(
        self, visible: Tensor | None = None, infrared: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Detect in one pair."""
        if infrared is not None:
            infrared = self._levels(infrared)[..., None]
        if visible is not None and self.homography:
            assert self.homography.infrared_size is not None
            visible = _warp(visible, np.asarray(self.homography), self.homography.infrared_size)
        frame = infrared if visible is None else visible
        assert frame is not None
        height, width = frame.shape[:2]
        resized = _fitted(width, height, self.info.image_size)

        boxes, scores = self.network(_prepare(visible, 3, resized), _prepare(infrared, 1, resized))
        selection = select(_padded_output(boxes, scores, self.limits.max_candidates), self.limits)
        boxes, scores, labels = (rows[0, : self.limits.max_detections] for rows in selection[:3])

        extent = _as_floats(*resized)
        scale = _as_floats(width, height) / extent
        if visible is not None and infrared is not None and not self.homography:
            scale = _refuse_unequal_views(scale, visible, infrared)
        boxes, inside = undo_resize(boxes, extent, scale, self.info.rotated)
        if self.homography:
            boxes = undo_registration(boxes, np.asarray(self.homography), self.info.rotated)
        elif self.info.rotated:
            boxes = geometry.to_long_edge(boxes)
        kept = (inside & (labels >= 0)).nonzero()[:, 0]
        return boxes[kept], scores[kept], labels[kept]

    def _levels(self, infrared: Tensor) -> Tensor:
        levels = self.info.input_settings.thermal
        if infrared.dtype != torch.uint8:
            infrared = to_levels(infrared.float(), levels.range)
        return 255 - infrared.float() if levels.black_hot else infrared


def _padded_output(boxes: Tensor, scores: Tensor, count: int) -> Output:
    """With ``count`` more anchors that score 0, so that NMS has one size for any image."""
    boxes, scores = (functional.pad(values, (0, 0, 0, count)) for values in (boxes, scores))
    return Output(scores, lambda anchors: boxes[0, anchors])


def _fitted(width: int, height: int, image_size: int) -> Size:
    """``preparation.fitted`` in the integer arithmetic that symbolic sizes allow."""
    longest = torch.sym_max(width, height)
    fitted_width, fitted_height = (
        torch.sym_max(1, (2 * side * image_size + longest) // (2 * longest))
        for side in (width, height)
    )
    return cast(Size, (fitted_width, fitted_height))


def _as_floats(*sizes: int) -> Tensor:
    return torch.stack([torch.scalar_tensor(size, dtype=torch.int64) for size in sizes]).float()


def _prepare(image: Tensor | None, channels: int, size: Size) -> Tensor:
    """An image ``[H, W, C]`` resized to ``size``, padded and in 0..1: ``[1, C, h, w]``."""
    width, height = size
    padded_width, padded_height = (MULTIPLE * ((side + MULTIPLE - 1) // MULTIPLE) for side in size)
    if image is None:
        return torch.full((1, channels, padded_height, padded_width), BLANK / 255)
    gaps = 0, padded_width - width, 0, padded_height - height
    return functional.pad(_resize(image, size)[None], gaps, value=BLANK) / 255


def _resize(image: Tensor, size: Size) -> Tensor:
    """``[H, W, C]`` as float32 ``[C, h, w]``, bilinear with antialiasing.

    It is written out because OpenVINO ignores the ``antialias`` attribute of ONNX's Resize.
    """
    width, height = size
    by_rows = _resize_first_axis(image, height)
    return _resize_first_axis(by_rows.transpose(0, 1), width).permute(2, 1, 0)


def _resize_first_axis(image: Tensor, length: int) -> Tensor:
    """Each new row is the mean of the old rows near it, weighted by a triangle."""
    old_length = image.shape[0]
    old, new = _as_floats(old_length, length)
    step = old / new
    radius = step.clamp(min=1)
    centres = (torch.arange(length)[:, None] + 0.5) * step
    taps = torch.arange(2 * ((old_length + length - 1) // length))
    rows = (centres - radius + 0.5).floor() + taps
    weights = (1 - (rows + 0.5 - centres).abs() / radius).clamp(min=0)
    nearest_rows = rows.clamp(min=0).minimum(old - 1)
    weights = weights.where(rows == nearest_rows, 0)
    weights = weights / weights.sum(1, keepdim=True)
    neighbours = functional.embedding(nearest_rows.long(), image.flatten(1)).float()
    return torch.bmm(weights[:, None], neighbours).reshape(length, *image.shape[1:])


def _warp(image: Tensor, matrix: np.ndarray, size: Size) -> Tensor:
    """The image ``[H, W, C]`` through a homography into a frame of ``size``, black outside it."""
    source_size = image.shape[1], image.shape[0]
    smaller = prefilter_size(matrix, source_size)
    planes = image.permute(2, 0, 1).float() if smaller == source_size else _resize(image, smaller)
    x, y = torch.meshgrid(*(torch.arange(side) + 0.5 for side in size), indexing="xy")
    points = geometry.project(torch.stack((x, y), -1), torch.from_numpy(np.linalg.inv(matrix)))
    grid = 2 * points / torch.tensor(source_size) - 1
    return functional.grid_sample(planes[None], grid[None], align_corners=False)[0].permute(1, 2, 0)


def _refuse_unequal_views(values: Tensor, visible: Tensor, infrared: Tensor) -> Tensor:
    """The two ``values``, through a node that fails if the two images differ in aspect.

    ONNX has no assertion, so the node is a Split into lengths that are wrong in that case.
    """
    if not torch.onnx.is_in_onnx_export():
        return values
    sides = _as_floats(visible.shape[1] * infrared.shape[0], visible.shape[0] * infrared.shape[1])
    # Not with abs(), which OpenVINO drops from values that it has computed from shapes.
    differ = (sides[:1] / sides[1:] - 1).square() > ASPECT_TOLERANCE**2
    parts = torch.onnx.ops.symbolic_multi_out(
        "Split",
        (values.flip(0), 1 + differ.long().expand(2)),
        dtypes=[values.dtype] * 2,
        shapes=[[1], [1]],
        metadata_props={"name": UNEQUAL_VIEWS},
    )
    return torch.cat(list(reversed(parts)))  # a Split that a Concat undoes would be optimised away
