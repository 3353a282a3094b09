"""Boxes to test and to time on."""

import math

import torch


def scattered(count, side=1024.0, upright=False):
    """Objects of 16 to 64 pixels, anywhere in a square."""
    angles = torch.rand(count, 1) * (0 if upright else 2 * math.pi)
    return torch.cat((torch.rand(count, 2) * side, 16 + 48 * torch.rand(count, 2), angles), dim=1)


def clustered(count, side=1024.0, upright=False):
    """Twenty jittered candidates for each object, as a detector gives them."""
    objects = scattered(-(-count // 20), side, upright).repeat(20, 1)[:count]
    return objects + torch.randn(count, 5) * torch.tensor([2, 2, 2, 2, 0 if upright else 0.05])


def slender(count, side=1024.0, width=0.5, angle_range=0.0):
    """Boxes of 200 to 800 by about ``width``, at 45 degrees or up to ``angle_range`` more."""
    unit = torch.rand(count, 5)
    scale = torch.tensor([side, side, 600, width, angle_range])
    return unit * scale + torch.tensor([0, 0, 200, width / 2, math.pi / 4])


def _changed(boxes, **fields):
    boxes = boxes.clone()
    for name, values in fields.items():
        boxes[:, "xywha".index(name)] = values
    return boxes


def hard_families(count):
    """Pairs of float32 boxes on which other libraries go wrong."""
    a = scattered(count)
    x, y, w, h, angle = a.unbind(1)
    unit = torch.rand(count)

    def moved(boxes, along, across=0.0):
        cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
        return _changed(
            boxes,
            x=boxes[:, 0] + along * cos - across * sin,
            y=boxes[:, 1] + along * sin + across * cos,
        )

    def jittered(boxes):
        return _changed(moved(boxes, unit * boxes[:, 2] / 2), w=boxes[:, 2] * 1.2, a=angle + unit)

    def resized(factor):
        scaled = a * torch.tensor([factor] * 4 + [1])
        return scaled, jittered(scaled)

    def grid():
        cells = torch.randint(1, 5, (count, 4)).float()
        return torch.cat((cells, torch.randint(8, (count, 1)) * math.pi / 4), dim=1)

    ulps = (a.view(torch.int32) + torch.randint(-3, 4, a.shape, dtype=torch.int32)).view(
        torch.float32
    )
    aspect = 10 ** (1 + 4 * unit)
    thin = _changed(a, w=1000, h=1000 / aspect)
    far = _changed(a, x=10 ** (4 + 3 * unit), y=-(10 ** (7 - 3 * unit)))
    specks = _changed(a, x=x / 1024, y=y / 1024, w=w * 1e-6, h=h * 1e-6)
    square = _changed(
        moved(thin, 400 * unit), w=1000 / aspect.sqrt(), h=1000 / aspect.sqrt(), a=unit
    )
    return {
        "identical": (a, a),
        "a few ulps apart": (a, ulps),
        "a shared edge": (a, moved(a, w)),
        "a shared corner": (a, moved(a, w, h)),
        "slid along an axis": (a, moved(a, unit * w)),
        "only the width changed": (a, _changed(a, w=w * (0.5 + unit))),
        "the 90 degree spelling": (a, _changed(a, w=h, h=w, a=angle + math.pi / 2)),
        "the 180 degree spelling": (a, _changed(a, a=angle - math.pi)),
        "nearly parallel": (a, _changed(moved(a, unit), a=angle + 10 ** (-7 + 5 * unit))),
        "thin and nearly parallel": (thin, _changed(moved(thin, 99), a=angle + 1 / aspect)),
        "thin in the other spelling": (
            thin,
            _changed(thin, w=1000 / aspect, h=1000, a=angle + math.pi / 2),
        ),
        "thin and crossing": (thin, _changed(thin, a=angle + 3 * unit)),
        "thin through a square of its area": (square, thin),
        "far from the origin": (far, jittered(far)),
        "coordinates from 0 to 1": resized(1 / 1024),
        "sides of 1e-5": (specks, jittered(specks)),
        "areas that underflow": resized(1e-30),
        "areas that overflow": resized(1e30),
        "many turns": (_changed(a, a=angle * 1e5), _changed(a, a=unit * -1e8)),
        "an integer grid": (grid(), grid()),
    }
