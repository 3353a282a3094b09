"""Identities for the objects of a stream, from the ``trackers`` library's ByteTrack.

ByteTrack (Zhang et al., 2022) starts tracks from confident detections, and uses weak ones to keep
them alive. That carries an object through a time in which one camera is absent and scores fall.
This module needs the ``track`` extra, so it is imported on use.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import supervision
import torch
from trackers import BaseIoU, ByteTrackTracker
from trackers.utils.state_representations import XYXYStateEstimator

from ivyolo import ops
from ivyolo.inference.detections import Detections
from ivyolo.inference.engine import Limits

_WEAK_CONFIDENCE = 0.1  # ByteTrack's floor for the detections that may continue a track
_LOST_SECONDS = 2  # how long an unseen object keeps its identity
_LIBRARY_FRAME_RATE = 30  # the library counts that time in frames at this rate


class Tracker:
    """Follows the objects that pass ``limits`` through the frames of one stream.

    The library knows only upright boxes. It is given each box turned upright about its centre, so
    its Kalman filter follows the true centre and sides. A track keeps the angle of its latest
    detection, and tracks are matched to detections by rotated IoU.
    """

    def __init__(self, limits: Limits, frame_rate: float | None) -> None:
        self._confidence = torch.tensor(limits.confidence)
        # The library passes bare coordinates around, so angles are looked up by those.
        self._detection_angles: dict[bytes, float] = {}
        self._library = ByteTrackTracker(
            lost_track_buffer=_LOST_SECONDS * _LIBRARY_FRAME_RATE,
            frame_rate=frame_rate or _LIBRARY_FRAME_RATE,
            # It is given 1 for a confident detection and 0 for a weak one.
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
            state_estimator_class=_estimator_with_angle(self._angle_of_detection),
            iou=_RotatedIoU(self._angles_of_tracks, self._angle_of_detection),
        )

    def update(self, detections: Detections, time: float | None) -> Detections:
        """The confident detections of the next frame, with their ``track_ids``.

        ``detections`` are those found with ``with_weak_detections(limits)``.
        """
        per_class = self._confidence.expand(len(detections.names))
        confident = detections.scores > per_class[detections.labels]
        boxes = detections.boxes.double().numpy()
        centres, half_sides = boxes[:, :2], boxes[:, 2:4] / 2
        upright = np.concatenate((centres - half_sides, centres + half_sides), axis=1)
        self._detection_angles = dict(zip(map(bytes, upright), boxes[:, 4].tolist(), strict=True))

        observed = supervision.Detections(
            xyxy=upright,
            confidence=confident.float().numpy(),
            data={"row": np.arange(len(detections))},
        )
        tracked = self._library.update(observed, timestamp=time)
        track_ids = np.full(len(detections), -1, np.int64)
        if len(tracked):
            track_ids[np.asarray(tracked.data["row"])] = np.asarray(tracked.tracker_id)
        # A cut that left weak detections standing took no confident one.
        truncated = detections.truncated and bool(confident.all())
        detections = replace(detections, track_ids=torch.from_numpy(track_ids), truncated=truncated)
        return detections[confident]

    def _angle_of_detection(self, xyxy: np.ndarray) -> float:
        return self._detection_angles[bytes(xyxy)]

    def _angles_of_tracks(self, predicted: np.ndarray) -> list[float]:
        tracks: list[Any] = self._library.tracks
        angles = {bytes(track.get_state_bbox()): track.state_estimator.angle for track in tracks}
        return [angles[bytes(xyxy)] for xyxy in predicted]


def with_weak_detections(limits: Limits) -> Limits:
    """``limits`` lowered to let through the weak detections that a tracker can use."""
    if not isinstance(limits.confidence, tuple):
        return limits._replace(confidence=min(limits.confidence, _WEAK_CONFIDENCE))
    lowered = (value if value > 1 else min(value, _WEAK_CONFIDENCE) for value in limits.confidence)
    return limits._replace(confidence=tuple(lowered))


def _estimator_with_angle(angle_of: Callable[[np.ndarray], float]) -> type[XYXYStateEstimator]:
    class EstimatorWithAngle(XYXYStateEstimator):
        def __init__(self, bbox: np.ndarray) -> None:
            super().__init__(bbox)
            self.angle = angle_of(bbox)

        def update(self, bbox: np.ndarray | None) -> None:
            super().update(bbox)
            if bbox is not None:
                self.angle = angle_of(bbox)

    return EstimatorWithAngle


class _RotatedIoU(BaseIoU):
    def __init__(
        self,
        angles_of_tracks: Callable[[np.ndarray], list[float]],
        angle_of_detection: Callable[[np.ndarray], float],
    ) -> None:
        self._angles_of_tracks = angles_of_tracks
        self._angle_of_detection = angle_of_detection

    def _compute(self, tracks: np.ndarray, detections: np.ndarray) -> np.ndarray:
        track_boxes = _rotated(tracks, self._angles_of_tracks(tracks))
        detection_boxes = _rotated(detections, list(map(self._angle_of_detection, detections)))
        return ops.box_iou_rotated(track_boxes, detection_boxes).numpy()


def _rotated(upright: np.ndarray, angles: list[float]) -> torch.Tensor:
    low, high = upright[:, :2], upright[:, 2:]
    return torch.from_numpy(np.column_stack(((low + high) / 2, high - low, angles)))
