"""Pictures of boxes on images."""

import colorsys
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch

from ivyolo.boxes import to_corners
from ivyolo.imaging.captions import CaptionPlacer, Colour, paste, tag
from ivyolo.imaging.images import Size, size_of

_GREY = (160, 160, 160)
_WHITE = (255, 255, 255)
_YELLOW = (255, 210, 60)
_TEXT_HEIGHT = 13  # in a picture of up to _USUAL_SIDE pixels; it grows with larger ones
_USUAL_SIDE = 640
_LARGEST_PROTECTED_SIDE = 64  # a caption may lie on a box whose sides are both longer
_LONGEST_NAME = 40
_WIDEST_VIDEO_PANEL = 1920


@dataclass(frozen=True)
class Overlay:
    """Boxes to draw on a pair of images: detections, best first, or labels."""

    boxes: torch.Tensor  # [N, 5]
    labels: torch.Tensor  # [N] positions in `names`; -1 gives a grey box with no name
    names: Sequence[str]
    scores: torch.Tensor | None = None
    infrared_boxes: torch.Tensor | None = None  # where the two images' pixels differ
    track_ids: torch.Tensor | None = None  # [N]; -1 for an object with no track

    @property
    def in_infrared(self) -> "Overlay":
        """The same objects in the infrared image's pixels."""
        return self if self.infrared_boxes is None else replace(self, boxes=self.infrared_boxes)


def draw(image: np.ndarray, overlay: Overlay, *, truth: Overlay | None = None) -> np.ndarray:
    """An RGB copy of an 8-bit image with the boxes on it, over white outlines of ``truth``.

    No caption covers a small object or another caption. Where one has to go without its class
    name, a key at the picture's edge gives the class of each colour.
    """
    picture = np.empty((*image.shape[:2], 3), np.uint8)
    _Markup(size_of(image), size_of(image), overlay, truth).paint(picture, image)
    return picture


def side_by_side(
    visible: np.ndarray | None,
    infrared: np.ndarray | None,
    overlay: Overlay,
    *,
    truth: Overlay | None = None,
    dropped: str | None = None,
    panel: Size | None = None,
) -> np.ndarray:
    """The cameras' images in one picture, at the height of the first, each as ``draw`` gives it.

    ``dropped`` names a camera that augmentation blanked. With ``panel`` both cameras get exactly
    that size, even an absent one, as the frames of a video need.
    """
    views = [
        ("visible", visible, overlay, truth),
        ("infrared", infrared, overlay.in_infrared, truth and truth.in_infrared),
    ]
    if panel is None:
        views = [view for view in views if view[1] is not None]
        sizes = [size_of(image) for image in (visible, infrared) if image is not None]
        height = sizes[0][1]
        widths = [max(1, round(size[0] * height / size[1])) for size in sizes]
    else:
        widths, height = [panel[0]] * 2, panel[1]

    picture = np.zeros((height, sum(widths), 3), np.uint8)
    markup = None  # the visible panel's serves the infrared one too, if nothing differs
    cells = np.split(picture, np.cumsum(widths)[:-1], axis=1)
    for cell, (camera, image, boxes, labels) in zip(cells, views, strict=True):
        if image is None:
            _mark(cell, f"no {camera} image")
            continue
        size = size_of(cell) if panel is None else _largest_in(size_of(image), panel)
        same_sizes = markup and (markup.size, markup.image_size) == (size, size_of(image))
        if not (markup and same_sizes and boxes is overlay and labels is truth):
            markup = _Markup(size, size_of(image), boxes, labels)
        markup.paint(cell, image)
        if camera == dropped:
            _mark(cell, f"{camera} camera dropped")
    return picture


def edges_on(visible: np.ndarray, infrared: np.ndarray) -> np.ndarray:
    """A registered pair side by side, with the infrared image's edges drawn on the visible one."""
    thermal = cv2.normalize(infrared, np.empty_like(infrared), 0, 255, cv2.NORM_MINMAX)
    smooth = cv2.GaussianBlur(thermal, (0, 0), _zoom(size_of(thermal)))
    strong = float(np.percentile(np.hypot(*cv2.spatialGradient(smooth)), 93))
    # Equalised, so that night frames show, and dimmed, so that the edges stand out.
    backdrop = cv2.equalizeHist(cv2.cvtColor(visible, cv2.COLOR_RGB2GRAY)) // 4 * 3
    outlined = cv2.cvtColor(backdrop, cv2.COLOR_GRAY2RGB)
    outlined[cv2.Canny(smooth, strong / 2, strong, L2gradient=True) > 0] = _colour(0)
    return np.hstack([outlined, cv2.cvtColor(thermal, cv2.COLOR_GRAY2RGB)])


def video_panel(size: Size) -> Size:
    """The ``panel`` for a video of frames of ``size``: at most 1920 pixels, with even sides."""
    scale = min(1.0, _WIDEST_VIDEO_PANEL / max(size))
    width, height = (max(2, round(side * scale / 2) * 2) for side in size)
    return width, height


def sheet(
    pictures: Sequence[np.ndarray],
    columns: int = 2,
    width: int = 960,
    titles: Sequence[str] | None = None,
) -> np.ndarray:
    """Pictures in a grid of cells ``width`` wide, each under its title."""
    gap, title_height = 4, 0 if titles is None else 20
    height = max(_largest_in(size_of(picture), (width, width))[1] for picture in pictures)
    columns = min(columns, len(pictures))
    rows = -(-len(pictures) // columns)
    pitch_x, pitch_y = width + gap, title_height + height + gap
    grid = np.full((rows * pitch_y, columns * pitch_x, 3), 255, np.uint8)
    for index, picture in enumerate(pictures):
        left, top = index % columns * pitch_x + gap // 2, index // columns * pitch_y + gap // 2
        scaled = _resized(picture, _largest_in(size_of(picture), (width, height)))
        paste(grid, scaled, left, top + title_height)
        if titles is not None:  # the end of a long path is what tells it from the others
            paste(grid, tag(titles[index], title_height, _WHITE)[:, -width:], left, top)
    return grid


def _largest_in(size: Size, cell: Size) -> Size:
    scale = min(cell[0] / size[0], cell[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _resized(image: np.ndarray, size: Size) -> np.ndarray:
    if size_of(image) == size:
        return image
    shrinks_much = image.shape[1] > 1.5 * size[0]
    return cv2.resize(
        image, size, interpolation=cv2.INTER_AREA if shrinks_much else cv2.INTER_LINEAR
    )


def _zoom(size: Size) -> float:
    return max(1.0, max(size) / _USUAL_SIDE)


def _mark(panel: np.ndarray, text: str) -> None:
    paste(panel, tag(text, round(_TEXT_HEIGHT * _zoom(size_of(panel))), _YELLOW), 0, 0)


@functools.cache
def _colour(label: int) -> Colour:
    if label < 0:
        return _GREY
    hue = (0.33 + label * 0.618034) % 1  # golden-ratio steps keep neighbouring classes far apart
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.7, 1))


class _Markup:
    """Outlines and captions, laid out for an image of ``image_size`` shown at ``size``."""

    def __init__(
        self, size: Size, image_size: Size, overlay: Overlay, truth: Overlay | None
    ) -> None:
        self.size, self.image_size = size, image_size
        self._outlines: list[tuple[np.ndarray, Colour, int]] = []  # the last is drawn on top
        self._placer = CaptionPlacer(size)
        if truth is not None:
            self._add_outlines(
                truth.boxes, [_GREY if label < 0 else _WHITE for label in truth.labels.tolist()]
            )
        bounds = self._add_outlines(
            overlay.boxes, [_colour(label) for label in overlay.labels.tolist()]
        )
        if truth is not None:
            self._placer.at_an_edge(tag("labels", round(_TEXT_HEIGHT * _zoom(size)), _WHITE))
        _place_captions(overlay, bounds, _zoom(size), self._placer)

    def paint(self, cell: np.ndarray, image: np.ndarray) -> None:
        """Draw at the top left of ``cell``. The image is resized first, to keep text sharp."""
        panel, scaled = cell[: self.size[1], : self.size[0]], _resized(image, self.size)
        if scaled.ndim == 2:
            cv2.cvtColor(scaled, cv2.COLOR_GRAY2RGB, dst=panel)
        else:
            panel[:] = scaled
        for outline, colour, thickness in self._outlines:
            cv2.polylines(panel, [outline], True, colour, thickness, cv2.LINE_AA, shift=4)
        self._placer.paint(panel)

    def _add_outlines(self, boxes: torch.Tensor, colours: Sequence[Colour]) -> np.ndarray:
        """Keep captions off the small boxes, and return all their upright bounds ``[N, 4]``."""
        corners = to_corners(boxes.detach().cpu().float()).nan_to_num().clamp(-1e5, 1e5).numpy()
        corners = corners * np.divide(self.size, self.image_size)
        low, high = np.floor(corners.min(1)) - 1, np.ceil(corners.max(1)) + 1
        bounds = np.concatenate([low, high], axis=1).astype(np.int32)
        short_sides, zoom = (high - low).min(1), _zoom(self.size)
        for rectangle in bounds[short_sides < _LARGEST_PROTECTED_SIDE * zoom].tolist():
            self._placer.reserve(rectangle)

        thicknesses = (short_sides // 16).clip(1, round(zoom)).astype(int).tolist()
        # OpenCV counts from the first pixel's centre, here in sixteenths of a pixel.
        outlines = np.rint((corners - 0.5) * 16).astype(np.int32)
        self._outlines += reversed(list(zip(outlines, colours, thicknesses, strict=True)))
        return bounds


def _place_captions(
    overlay: Overlay, bounds: np.ndarray, zoom: float, placer: CaptionPlacer
) -> None:
    count, full_height = len(bounds), round(_TEXT_HEIGHT * zoom)
    scores = [None] * count if overlay.scores is None else overlay.scores.tolist()
    track_ids = [-1] * count if overlay.track_ids is None else overlay.track_ids.tolist()
    long_sides = (bounds[:, 2:] - bounds[:, :2]).max(1).tolist()
    unnamed, short_captions = set(), []
    for box, long_side, label, score, track_id in zip(
        bounds.tolist(), long_sides, overlay.labels.tolist(), scores, track_ids, strict=True
    ):
        if label < 0:
            continue
        details = [f"#{track_id}"] if track_id >= 0 else []
        if score is not None:
            details.append(f"{score:.2f}")
        is_small = long_side < 2 * full_height  # its full caption would be larger than itself
        height, colour = _TEXT_HEIGHT if is_small else full_height, _colour(label)
        if not is_small:
            words = [overlay.names[label][:_LONGEST_NAME], *details]
            if placer.beside(box, np.hstack([tag(word, height, colour) for word in words])):
                continue
        unnamed.add(label)
        if details:
            short_captions.append((box, tag(details[0], height, colour)))
    for label in sorted(unnamed):
        placer.at_an_edge(tag(overlay.names[label][:_LONGEST_NAME], full_height, _colour(label)))
    for box, caption in short_captions:
        placer.beside(box, caption)
