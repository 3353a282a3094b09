from dataclasses import replace

import torch

from ivyolo import ops
from ivyolo.model.input_settings import InputSettings


def assert_finds(detections, boxes):
    """Most of the labelled ``boxes`` have a detection."""
    assert (ops.box_iou_rotated(boxes, detections.boxes).amax(1) > 0.5).float().mean() >= 0.7


def assert_same(actual, expected, atol=1e-2):
    assert len(expected) > 0
    assert actual.labels.tolist() == expected.labels.tolist()
    torch.testing.assert_close(actual.scores, expected.scores, atol=atol, rtol=0)
    torch.testing.assert_close(actual.boxes, expected.boxes, atol=atol, rtol=0)


def with_settings(checkpoint, **settings):
    return replace(checkpoint, input_settings=InputSettings(**settings))
