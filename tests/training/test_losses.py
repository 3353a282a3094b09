import math

import pytest
import torch

from ivyolo import boxes
from ivyolo.model.config import DEFAULT_BINS as BINS
from ivyolo.model.head import Predictions
from ivyolo.ops.anchors import anchor_points
from ivyolo.training.box_loss import BOX_LOSSES, focaler_ciou, piou2
from ivyolo.training.config import Recipe
from ivyolo.training.loss import detection_loss, distribution_loss
from tests.ops.scenes import scattered

SIZE, STRIDES = (32, 32), (4, 8)


def test_piou2_has_the_published_values_and_pulls_distant_boxes_in():
    predicted = boxes.from_xyxy(
        torch.tensor([[2, 2, 12, 12], [0, 0, 20, 10], [100, 0, 110, 10]])
    ).requires_grad_()
    losses = piou2(predicted, boxes.from_xyxy(torch.tensor([0, 0, 10, 10])).expand(3, 5))
    assert losses.tolist() == pytest.approx([0.584848, 0.610894, 0.052552], abs=2e-6)
    assert torch.autograd.grad(losses[2], predicted)[0][2, 0] > 0


def test_focaler_ciou_is_equation_11():
    peer = pytest.importorskip("torchvision.ops")
    a, b = (scattered(50, 60, upright=True) for _ in "ab")
    corners = boxes.to_xyxy(a), boxes.to_xyxy(b)
    iou = peer.box_iou(*corners).diagonal()
    expected = peer.complete_box_iou_loss(*corners) + iou - (iou / 0.95).clamp(max=1)
    torch.testing.assert_close(focaler_ciou(a, b), expected)


@pytest.mark.parametrize("name", BOX_LOSSES)
def test_turning_both_boxes_changes_no_loss(name):
    def turned(b):
        return torch.stack(
            (*boxes.rotate(b[:, 0], b[:, 1], torch.tensor(0.7)), b[:, 2], b[:, 3], b[:, 4] + 0.7), 1
        )

    a, b = scattered(30, 40), scattered(30, 40)
    torch.testing.assert_close(BOX_LOSSES[name](turned(a), turned(b)), BOX_LOSSES[name](a, b))


def test_dfl_is_cross_entropy_with_the_two_nearest_bins():
    logits = torch.randn(4 * BINS)
    loss = distribution_loss(
        logits, torch.tensor([10.0, 10, 4]), boxes.from_xyxy(torch.tensor([5, 10, 18, 900]))
    )
    logs = logits.view(4, BINS).log_softmax(1)
    expected = 0.75 * logs[0, 1] + 0.25 * logs[0, 2] + logs[1, 0] + logs[2, 2] + logs[3, 15]
    torch.testing.assert_close(loss, -expected / 4)


def losses_and_gradients(targets, labels):
    torch.manual_seed(0)
    logits = (
        torch.randn(1, 80, 2, requires_grad=True),
        (torch.randn(1, 80, 65) - torch.arange(65) % 16).requires_grad_(),
    )
    predictions = Predictions(*logits, anchor_points(SIZE, STRIDES, torch.device("cpu")))
    losses = detection_loss(
        predictions, torch.tensor([targets]), torch.tensor([labels]), SIZE, STRIDES, Recipe()
    )
    return losses, *torch.autograd.grad(losses.sum(), logits)


def test_both_spellings_of_a_box_cost_the_same_and_padding_costs_nothing():
    first = losses_and_gradients([[15.0, 17, 14, 9, 0.3]], [1])
    second = losses_and_gradients([[15.0, 17, 9, 14, 0.3 + math.pi / 2], [0] * 5], [1, 0])
    assert (first[0] > 0).all()
    torch.testing.assert_close(first, second)


def test_no_objects_teach_background_and_an_ignore_region_nothing():
    losses, by_class, by_box = losses_and_gradients([[8.0, 16, 16, 32, 0]], [-1])
    inside = anchor_points(SIZE, STRIDES, torch.device("cpu"))[:, 0] < 16
    assert losses[0] == losses[2] == 0 == by_box.abs().max() == by_class[0, inside].abs().max()
    assert (by_class[0, ~inside] > 0).all()
