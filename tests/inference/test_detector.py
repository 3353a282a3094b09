import copy
import math
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from ivyolo import IVYOLO, Detector, InputError, ModelConfig, evaluate, ops
from ivyolo.data import open_dataset
from ivyolo.inference import engine
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import Homography, ThermalLevels
from tests.inference.support import assert_finds, assert_same, with_settings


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
    prepared = Detector(model, 96, device, "float32").engine
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with ops.use_backend("reference"):
            expected = model.eval()(images[:, :3], images[:, 3:])
        out = prepared.network(images.to(device, memory_format=torch.channels_last))
        every = torch.arange(len(expected.anchors), device=device).expand(2, -1)
        torch.testing.assert_close(
            out.scores.cpu(), expected.class_logits.sigmoid(), atol=1e-3, rtol=0
        )
        torch.testing.assert_close(out.decode(every).cpu(), expected.boxes(), atol=0.02, rtol=1e-3)


def test_boxes_are_in_the_source_images_pixels(detector, sample):
    detections = detector(sample.visible, sample.infrared)
    assert_finds(detections, sample.boxes)
    assert detections.scores.tolist() == sorted(detections.scores.tolist(), reverse=True)
    assert (detections.xyxy.shape, detections.corners.shape) == (
        (len(detections), 4),
        (len(detections), 4, 2),
    )

    large = detector(
        cv2.resize(sample.visible, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC), sample.infrared
    )
    assert_finds(large, sample.boxes * torch.tensor([3, 3, 3, 3, 1]))
    assert_finds(large.in_infrared, sample.boxes)


def test_a_homography_gives_boxes_in_both_frames(detector, sample):
    wide = np.pad(sample.visible, ((10, 50), (30, 0), (0, 0)))
    with pytest.raises(InputError, match="homography"):
        detector(wide, sample.infrared)
    detections = detector(wide, sample.infrared, homography="1 0 -30 0 1 -10 0 0 1")
    plain = detector(sample.visible, sample.infrared)
    torch.testing.assert_close(detections.in_infrared.boxes, plain.boxes, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        detections.corners, plain.corners + torch.tensor([30, 10]), atol=1e-3, rtol=0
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
        ((*pair, [0.5]), "1 values, for 3 classes"),
        ((*pair, {"bus": 0.5}), r"'bus' is not among the 3 names \(car, truck, person\)"),
        (([pair[0], pair[0][:20]], [pair[1], pair[1]]), "pair 1 of the lists"),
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


def test_rotated_boxes_have_one_angle_range_and_side_order(detector, sample):
    large = cv2.resize(sample.visible, None, fx=2, fy=2)
    scaled = detector(large, sample.infrared, 0.001)
    for detections in (
        detector(sample.visible, sample.infrared, 0.001),
        scaled,
        scaled.in_infrared,
    ):
        _, _, width, height, angle = detections.boxes.unbind(1)
        assert len(detections) > 10
        assert (width >= height).all()
        assert ((angle >= -math.pi / 2) & (angle < math.pi / 2)).all()


def test_stored_settings_apply_unless_the_call_changes_them(checkpoint, detector, sample):
    homography = Homography([1, 0, -30, 0, 1, -10, 0, 0, 1], (126, 124), (96, 64))
    levels = ThermalLevels(range=(1000, 3550), black_hot=True)
    stored = Detector(
        with_settings(checkpoint, homography=homography, thermal=levels), precision="float32"
    )
    wide = np.pad(sample.visible, ((10, 50), (30, 0), (0, 0)))
    raw = 3550 - 10 * sample.infrared.astype(np.uint16)
    expected = detector(sample.visible, sample.infrared)
    assert_same(stored(wide, raw).in_infrared, expected)
    assert_same(stored(sample.visible, raw, homography=False), expected)
    assert_same(stored(wide, sample.infrared, thermal={"black_hot": False}).in_infrared, expected)
    with pytest.raises(InputError, match="the homography is for 126x124"):
        stored(sample.visible, raw)

    # Without its partner the visible image is still cut to the view that was trained on.
    alone = stored(wide, None)
    assert (alone.size, alone.in_infrared.size) == ((126, 124), (96, 64))
    assert_same(alone.in_infrared, detector(sample.visible, None))


def test_a_pickled_detector_has_the_same_weights_and_settings(checkpoint, sample):
    original = Detector(
        with_settings(checkpoint, thermal=ThermalLevels(black_hot=True)), 128, precision="float32"
    )
    pair = sample.visible, 255 - sample.infrared
    expected = original(*pair)
    restored = pickle.loads(pickle.dumps(original))
    assert (restored.image_size, restored.tile_size) == (128, original.tile_size)
    assert_same(restored(*pair), expected, atol=1e-4)


def test_a_cut_is_flagged_and_logged_once(checkpoint, sample, caplog, monkeypatch):
    detector = Detector(checkpoint, precision="float32")
    pair = sample.visible, sample.infrared
    count = len(detector(*pair))
    assert not detector(*pair, max_detections=count).truncated
    assert detector(*pair, max_detections=count - 1, warn_truncated=False).truncated
    assert not caplog.text
    assert all(d.truncated for d in detector([pair[0]] * 2, [pair[1]] * 2, 0.25, 0.5, count - 1))
    assert caplog.text.count(f"max_detections={count - 1}") == 1

    monkeypatch.setattr(engine.Limits, "max_candidates", 3)
    capped = detector(*pair)
    assert capped.truncated
    assert len(capped) <= 3


def test_classes_and_their_confidences_filter_before_the_cut(detector, sample):
    pair = sample.visible, sample.infrared
    everything = detector(*pair, 0.005)
    label = everything[-1].label
    name = detector.names[label]
    of_class = everything.labels == label
    assert not of_class.all()
    for classes in (name, [name.upper()], [label], torch.tensor([label])):
        assert_same(detector(*pair, 0.005, classes=classes), everything[of_class])
    assert_same(detector(*pair, 0.005, max_detections=1, classes=name), everything[of_class][:1])
    assert_same(detector(*pair, {name: 0.005}), everything[of_class | (everything.scores > 0.25)])


def test_class_agnostic_nms_leaves_no_overlap_between_classes(detector, sample):
    def largest_overlap(**options):
        boxes = detector(sample.visible, sample.infrared, 0.001, **options).boxes
        return ops.box_iou_rotated(boxes, boxes).triu(1).max()

    assert largest_overlap(class_agnostic=True) <= 0.5 + 1e-4 < largest_overlap()


def test_encoded_bytes_and_one_four_channel_file(detector, sample, tmp_path):
    expected = detector(sample.visible, sample.infrared)
    images = sample.visible[..., ::-1], sample.infrared
    assert_same(detector(*(cv2.imencode(".png", image)[1].tobytes() for image in images)), expected)
    path = tmp_path / "rgbt.png"
    Image.fromarray(np.dstack((sample.visible, sample.infrared))).save(path)
    assert_same(detector(path, path), expected)


def test_a_one_camera_network_refuses_the_other_camera_alone(sample, tmp_path):
    detector = Detector(IVYOLO(ModelConfig(["a"], p2=False, cameras="infrared")), 96)
    assert detector(infrared=sample.infrared).size == (96, 64)
    with pytest.raises(InputError, match="reads the infrared camera alone"):
        detector(sample.infrared)
    with pytest.raises(InputError, match="reads the infrared camera alone"):
        detector.stream(tmp_path)


class Maximum(torch.nn.Module):
    def forward(self, visible, infrared):
        return torch.maximum(visible, infrared)


def test_a_network_with_a_part_of_ones_own(checkpoint, sample, tmp_path):
    def build(config):
        return IVYOLO(config, fusion=lambda channels: Maximum())

    model = build(checkpoint.model.config).eval()
    model.load_state_dict(checkpoint.model.state_dict(), strict=False)
    path = tmp_path / "own.safetensors"
    replace(checkpoint, model=model).save(path)
    with pytest.raises(InputError, match="Maximum"):
        Detector.load(path)
    detector = Detector.load(path, precision="float32", model=build)

    images = torch.from_numpy(np.dstack((sample.visible, sample.infrared))).permute(2, 0, 1) / 255
    with torch.no_grad():
        best = model(images[None, :3], images[None, 3:]).class_logits.max().sigmoid().item()
    assert detector(sample.visible, sample.infrared, 0)[0].score == pytest.approx(best, rel=1e-3)
