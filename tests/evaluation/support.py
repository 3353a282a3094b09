import contextlib
import io

import numpy as np


def coco_problem(seed, images=40, detections=30, whole=True, objects=8):
    """Labels with crowds, sizes and an empty class, and detections with ties near and far."""
    random = np.random.default_rng(seed)
    annotations, results = [], []
    ids = random.permutation(images * 3)[:images].tolist()
    for image in ids:
        count = random.integers(2 * objects)
        boxes = np.hstack(
            (random.uniform(0, 300, (count + 1, 2)), 2 ** random.uniform(2, 7.5, (count + 1, 2)))
        )
        classes = random.choice([3, 5, 9], count + 1)
        near = random.integers(count + 1, size=detections)
        found = boxes[near] + boxes[near][:, [2, 3, 2, 3]] * random.uniform(
            -1, 1, (detections, 4)
        ) * random.uniform(0, 0.6, (detections, 1))
        boxes, found = (b.round(0 if whole else 6) for b in (boxes, found))
        for box, number in zip(boxes[:count].tolist(), classes.tolist(), strict=False):
            extras = {
                "area": box[2] * box[3] * random.choice([1, 0.7]),
                "iscrowd": int(random.random() < 0.15),
            }
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image,
                    "category_id": number,
                    "bbox": box,
                    **extras,
                }
            )
        guesses = np.where(
            random.random(detections) < 0.8, classes[near], random.choice([3, 5, 9, 11], detections)
        )
        scores = random.random(detections).round(1 if whole else 6)
        results += [
            {"image_id": image, "category_id": number, "bbox": box, "score": score}
            for box, number, score in zip(
                found.tolist(), guesses.tolist(), scores.tolist(), strict=True
            )
        ]
    labels = {
        "info": {},
        "images": [
            {"id": image, "file_name": f"f{n}.png", "width": 500, "height": 500}
            for n, image in enumerate(ids)
        ],
        "categories": [{"id": number, "name": f"class {number}"} for number in (3, 5, 9, 11)],
        "annotations": annotations,
    }
    return labels, results


COCO_FIGURES = {
    **{"mAP50-95": 0, "mAP50": 1, "mAP75": 2, "mAP_small": 3, "mAP_medium": 4, "mAP_large": 5},
    **{"mAR": 8, "mAR_small": 9, "mAR_medium": 10, "mAR_large": 11},
}


def pycocotools_scores(labels, results):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(labels))
        judge = COCOeval(truth, truth.loadRes(str(results)), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return {
        name: None if judge.stats[i] < 0 else 100 * judge.stats[i]
        for name, i in COCO_FIGURES.items()
    }


def rotated_problem():
    """Rotated labels of three classes in 50 images, and detections near them, best first."""
    random = np.random.default_rng(0)
    annotations, results = [], []
    for image in range(50):
        boxes = random.uniform([0, 0, 8, 8, -1.5], [200, 200, 60, 60, 1.5], (12, 5))
        classes, near = random.integers(3, size=12), random.integers(12, size=40)
        errors = random.uniform(-1, 1, (40, 5)) * [8, 8, 6, 6, 0.4] * random.random((40, 1))
        guesses = np.roll(classes[near], image % 9 == 0)
        scores = np.sort(random.random(40))[::-1]
        annotations += [
            {"image_id": image, "category_id": int(number), "rbox": box.tolist()}
            for number, box in zip(classes, boxes, strict=True)
        ]
        results += [
            {"image_id": image, "category_id": int(number), "rbox": box.tolist(), "score": score}
            for number, box, score in zip(guesses, boxes[near] + errors, scores, strict=True)
        ]
    labels = {
        "images": [{"id": image} for image in range(50)],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(3)],
        "annotations": annotations,
    }
    return labels, results
