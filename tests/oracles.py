"""Slow, plain answers that share no code or method with the product."""

import mpmath

mpmath.mp.dps = 80


def corners_of(box):
    cx, cy, w, h, angle = map(mpmath.mpf, box)
    cos, sin = mpmath.cos(angle), mpmath.sin(angle)
    offsets = (-w / 2, -h / 2), (w / 2, -h / 2), (w / 2, h / 2), (-w / 2, h / 2)
    return [(cx + x * cos - y * sin, cy + x * sin + y * cos) for x, y in offsets]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _signed_area(polygon):
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in _edges(polygon)) / 2


def polygon_iou(subject, window):
    """Sutherland and Hodgman's clipping. ``window`` is convex."""
    subject, window = ([tuple(map(mpmath.mpf, point)) for point in p] for p in (subject, window))
    window = window if _signed_area(window) > 0 else window[::-1]
    clipped = subject
    for a, b in _edges(window):
        sides = [(b[0] - a[0]) * (p[1] - a[1]) - (b[1] - a[1]) * (p[0] - a[0]) for p in clipped]
        remaining = []
        for (p, s), (q, t) in _edges(list(zip(clipped, sides, strict=True))):
            if s >= 0:
                remaining.append(p)
            if s * t < 0:
                remaining.append(tuple(p[i] + (q[i] - p[i]) * s / (s - t) for i in (0, 1)))
        clipped = remaining
    shared = abs(_signed_area(clipped))
    return float(shared / (abs(_signed_area(subject)) + _signed_area(window) - shared))


def box_iou(a, b):
    return polygon_iou(corners_of(a), corners_of(b))


def greedy_nms(overlaps, scores, threshold, labels=None):
    beats = (overlaps > threshold).numpy()
    if labels is not None:
        beats &= (labels[:, None] == labels).numpy()
    kept, scores = [], scores.tolist()
    for index in sorted(range(len(scores)), key=lambda i: (-scores[i], i)):
        if not beats[kept, index].any():
            kept.append(index)
    return kept
