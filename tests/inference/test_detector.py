import copy

import cv2
import numpy as np
import pytest
import torch

from ivyolo import IVYOLO, Detector, InputError, ModelConfig, evaluate, ops
from ivyolo.data import open_dataset
from ivyolo.inference import graphs
from ivyolo.model.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained.last, precision="float32")


@pytest.fixture(scope="module")
def sample(scenes):
    return max(open_dataset(scenes), key=lambda sample: len(sample.boxes))


def assert_finds(found, boxes, least=0.5):
    assert (ops.box_iou_rotated(boxes, found.boxes).amax(1) > least).float().mean() >= 0.7


@pytest.mark.parametrize(
    "switch", [{}, {"bi_fusion": False, "p2": False}, {"cameras": "visible", "rotated": False}]
)
def test_the_prepared_network_is_the_callers_which_stays_as_it_was(switch, device):
    model = IVYOLO(ModelConfig(["a", "b"], **{"rotated": True} | switch))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(*(0.02, 0.2) if name.endswith("running_var") else (-0.2, 1))
    images = torch.rand(2, 4, 64, 96)
    for module in model.modules():
        module.momentum = 1
    model(images[:, :3], images[:, 3:])  # statistics that keep every layer's scale sane
    before = copy.deepcopy(model.state_dict())
    engine = Detector(model, 96, device, "float32").engine
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with ops.use_backend("reference"):
            expected = model.eval()(images[:, :3], images[:, 3:])
        out = engine.network(images.to(device, memory_format=torch.channels_last))
        every = torch.arange(len(expected.anchors), device=device).expand(2, -1)
        torch.testing.assert_close(
            out.scores.cpu(), expected.class_logits.sigmoid(), atol=1e-3, rtol=0
        )
        torch.testing.assert_close(out.decode(every).cpu(), expected.boxes(), atol=0.02, rtol=1e-3)


def test_boxes_are_in_the_source_images_pixels(detector, sample):
    found = detector(sample.visible, sample.infrared)
    assert_finds(found, sample.boxes)
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)
    assert (found.xyxy.shape, found.corners.shape) == ((len(found), 4), (len(found), 4, 2))

    large = detector(
        cv2.resize(sample.visible, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC), sample.infrared
    )
    assert_finds(large, sample.boxes * torch.tensor([3, 3, 3, 3, 1]))
    assert_finds(large.in_infrared, sample.boxes)


def test_a_homography_gives_boxes_in_both_frames(detector, sample):
    wide = np.pad(sample.visible, ((10, 50), (30, 0), (0, 0)))
    with pytest.raises(InputError, match="homography"):
        detector(wide, sample.infrared)
    found = detector(wide, sample.infrared, homography="1 0 -30 0 1 -10 0 0 1")
    plain = detector(sample.visible, sample.infrared)
    torch.testing.assert_close(found.in_infrared.boxes, plain.boxes, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        found.corners, plain.corners + torch.tensor([30, 10]), atol=1e-3, rtol=0
    )


def test_a_list_of_mixed_sizes_equals_its_pairs_one_by_one(detector, scenes):
    cuts = [(64, 96), (40, 96), (64, 96), (64, 20), (1, 96)]
    pairs = [
        (s.visible[:h, :w], s.infrared[:h, :w])
        for s, (h, w) in zip(open_dataset(scenes), cuts, strict=False)
    ]
    pairs += [(None, pairs[0][1]), (pairs[0][0], None)]
    for together, pair in zip(detector(*zip(*pairs, strict=True)), pairs, strict=True):
        alone = detector(*pair)
        torch.testing.assert_close(
            (together.boxes, together.scores), (alone.boxes, alone.scores), atol=1e-2, rtol=0
        )
    assert detector([], []) == []


def test_limits_and_mistakes(detector, sample):
    pair = sample.visible, sample.infrared
    assert len(detector(*pair, confidence=1)) == 0
    assert detector(*pair, confidence=1).as_records() == []
    assert len(detector(*pair, confidence=0, max_detections=3)) == 3
    for arguments, message in (
        ((None, None), "both None"),
        (([pair[0]], pair[1]), "two lists"),
        ((*pair, 25), "confidence"),
    ):
        with pytest.raises(InputError, match=message):
            detector(*arguments)


def test_conditions_and_16_bits(trained, scenes, detector):
    scores = {
        c: evaluate(detector, scenes, condition=c)["mAP50"]
        for c in ("pair", "visible-only", "infrared-only", "shifted")
    }
    assert scores["pair"] == max(scores.values())
    assert min(scores.values()) > 25
    assert evaluate(Detector.load(trained.last, precision="bfloat16"), scenes)[
        "mAP50"
    ] == pytest.approx(scores["pair"], abs=2)


def test_classes_match_by_name(trained, scenes):
    model = Checkpoint.load(trained.last).model
    expected = evaluate(Detector(model, 96, precision="float32"), scenes)
    model.config = ModelConfig(["PERSON", "truck", "car"], rotated=True)
    for head in model.heads:
        head.classes.weight.data, head.classes.bias.data = (
            head.classes.weight.flip(0),
            head.classes.bias.flip(0),
        )
    assert evaluate(Detector(model, 96, precision="float32"), scenes).summary == pytest.approx(
        expected.summary
    )


def test_the_graph_cache_captures_repeats_and_stays_bounded(monkeypatch):
    class Replay:
        def __init__(self, source):
            self.source, self.result = source, source.clone()

        def replay(self):
            self.result.copy_(self.source * 2)

    captured = []

    def capture(tensor, setting):
        captured.append(len(tensor))
        graph = Replay(tensor.clone())
        return graphs._Graph(graph, graph.source, graph.result)

    cache = graphs.GraphCache(lambda tensor, setting: tensor * 2, torch.device("cpu"))
    monkeypatch.setattr(cache, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "device", lambda index: torch.no_grad())
    for size in (1, 1, 1, *range(2, 3 + graphs.MOST_SHAPES), 1):
        tensor = torch.rand(size)
        assert torch.equal(cache(tensor, None), tensor * 2)
    assert (captured, len(cache._graphs)) == ([1], graphs.MOST_SHAPES)
