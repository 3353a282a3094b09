"""The box ops under torch.export, ONNX export and torch.jit.trace, on other boxes than traced."""

import logging

import pytest
import torch

from ivyolo import ops
from tests.ops.scenes import clustered, scattered
from tests.ops.test_iou import EMPTY


@pytest.fixture(autouse=True)
def _no_debug_records():
    """pytest's handler makes torch format a record for each traced size, which is slow."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)


class BoxOps(torch.nn.Module):
    def forward(self, boxes, scores, labels):
        padded, counts = ops.nms_rotated_padded(
            boxes, scores, 0.3, labels, score_threshold=0.25, max_detections=20
        )
        return padded, counts, ops.box_iou_rotated(boxes, boxes[:, 1:])


class Nms(torch.nn.Module):
    def forward(self, boxes, scores):
        return ops.nms_rotated(boxes, scores, 0.5)


def scene(boxes):
    """Two images, with many tied scores."""
    boxes = boxes.view(2, -1, 5)
    return boxes, torch.randint(8, boxes.shape[:2]) / 8, torch.randint(2, boxes.shape[:2])


def test_the_matrix_and_padded_nms_run_in_onnx_runtime():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    program = torch.onnx.export(BoxOps().eval(), scene(scattered(300)), verbose=False)
    assert {node.domain for node in program.model.graph.all_nodes()} == {""}
    for boxes in (torch.cat((EMPTY, clustered(290, 200))), scattered(300, 8)):
        inputs = scene(boxes)
        for exported in (program, program.exported_program.module()):
            torch.testing.assert_close(tuple(exported(*inputs)), BoxOps()(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_exported_and_traced_nms_take_any_number_of_boxes():
    example = clustered(40), torch.rand(40)
    count = torch.export.Dim("count")
    program = torch.export.export(Nms(), example, dynamic_shapes=[{0: count}, {0: count}])
    assert "ivyolo" not in program.graph_module.code
    for exported in (program.module(), torch.jit.trace(Nms(), example)):
        for size in (0, 1, 500):
            boxes, scores = clustered(size, 300), torch.randint(9, (size,)) / 4
            assert torch.equal(exported(boxes, scores), Nms()(boxes, scores))
