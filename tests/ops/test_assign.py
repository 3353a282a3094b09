import math

import pytest
import torch

from ivyolo import ops
from ivyolo.ops.anchors import anchor_points
from tests import oracles

SIZE, STRIDES = (32, 48), (4, 8, 16)
POINTS = anchor_points(SIZE, STRIDES, torch.device("cpu"))


def predictions(batch):
    rest = torch.rand(batch, len(POINTS), 3) * torch.tensor([20, 20, 3]) + torch.tensor([3, 3, 0])
    return torch.rand(batch, len(POINTS), 2), torch.cat(
        (POINTS[:, :2].expand(batch, -1, -1), rest), 2
    )


def assign(device, *tensors, top_k=4):
    result = ops.assign_labels(*(tensor.to(device) for tensor in tensors), SIZE, STRIDES, top_k)
    return ops.Assignment(*(tensor.cpu() for tensor in result))


def holds(box, point, least):
    offset = complex(point[0] - box[0], point[1] - box[1]) * complex(
        math.cos(box[4]), -math.sin(box[4])
    )
    return abs(offset.real) < max(box[2], least) / 2 and abs(offset.imag) < max(box[3], least) / 2


def by_hand(scores, boxes, targets, labels, top_k):
    """{(target, anchor): quality}, and the ignored anchors."""
    picks, ignored = {}, set()
    for target, (box, label) in enumerate(zip(targets, labels, strict=True)):
        inside = [
            a for a, point in enumerate(POINTS.tolist()) if holds(box, point, 8 * (label >= 0))
        ]
        if label < 0:
            ignored.update(inside)
            continue
        ious = {a: oracles.box_iou(box, boxes[a]) for a in inside}
        fits = {a: math.sqrt(scores[a][label]) * iou**6 for a, iou in ious.items() if iou}
        picks |= {
            (target, a): (ious[a], fits[a]) for a in sorted(fits, key=lambda a: -fits[a])[:top_k]
        }
    won = {
        key: v
        for key, v in picks.items()
        if v[0] == max(o[0] for k, o in picks.items() if k[1] == key[1])
    }
    target_scores = {}
    for (target, anchor), (_, fit) in won.items():
        ious, fits = zip(*(value for key, value in won.items() if key[0] == target), strict=True)
        target_scores[target, anchor] = fit / max(fits) * max(ious)
    return target_scores, ignored - {anchor for _, anchor in won}


@pytest.mark.parametrize("top_k", [1, 4, 32])
def test_it_follows_the_rule(box_device, top_k):
    scores, boxes = predictions(2)
    targets = torch.rand(2, 6, 5) * torch.tensor([56, 36, 25, 25, 3]) + torch.tensor(
        [-4, -2, 1, 1, 0]
    )
    labels = torch.tensor([[0, 1, -1, 0, 1, 1], [1, 1, 0, 0, 0, -1]])
    result = assign(box_device, scores, boxes, targets, labels, top_k=top_k)
    for image in range(2):
        target_scores, ignored = by_hand(
            *(t[image].tolist() for t in (scores, boxes, targets, labels)), top_k
        )
        slots = (result.anchors[image] >= 0).nonzero().tolist()
        found = {
            (t, int(result.anchors[image, t, k])): float(result.target_scores[image, t, k])
            for t, k in slots
        }
        assert found == pytest.approx(target_scores, abs=1e-4)
        assert set(result.ignored[image].nonzero()[:, 0].tolist()) == ignored
    assert (result.target_scores[result.anchors < 0] == 0).all()


def test_a_speck_gets_anchors_and_a_twin_gets_none(box_device):
    scores, boxes = predictions(1)
    targets = torch.tensor([[[16, 16, 1, 1, 0.0]] * 2])
    boxes[..., 2:4] = 12
    result = assign(box_device, scores, boxes, targets, torch.zeros(1, 2, dtype=torch.int32))
    assert (result.anchors >= 0).sum(-1).tolist() == [[4, 0]]


def test_padding_and_nonsense_assign_nothing(box_device):
    scores, boxes = predictions(1)
    targets = torch.tensor([[[0, 0, 0, 0, 0], [math.nan] * 5, [1e30, 9, 9, 9, 0], [9, 9, 9, 9, 0]]])
    result = assign(box_device, scores, boxes, targets, torch.tensor([[0, -1, 0, 2**40]]))
    assert (result.anchors == -1).all()
    assert not result.ignored.any()
    result = assign(box_device, scores * math.nan, boxes, targets[:, 3:], torch.tensor([[0]]))
    assert (result.target_scores == 0).all()
    assert assign(
        box_device, scores, boxes, targets[:, :0], torch.zeros(1, 0).long()
    ).anchors.shape == (1, 0, 4)
