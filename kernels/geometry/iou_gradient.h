// The gradient of the IoU. With S the sum of the two areas,
//
//   d IoU = ((1 + IoU) d intersection - IoU dS) / union.
//
// Moving an edge sweeps the part of it that lies inside the other box,
// so that part's length and midpoint are all that is needed. Nearly coincident edges make both
// ill-conditioned, hence double throughout.
#pragma once

#include "geometry/iou.h"

namespace ivyolo {

// The part of an edge that lies inside the other box, measured from the edge's middle.
struct Segment {
  double from, to, weight;
};

// Narrows `segment` to where |start + t * step| <= half. An edge on the border counts half.
IVYOLO_INLINE Segment clip(Segment segment, double start, double step, double inverse_step,
                           double half) {
  const double t0 = (-half - start) * inverse_step, t1 = (half - start) * inverse_step;
  const double offset = std::fabs(start);
  const double inside = (offset < half ? 0.5 : 0.0) + (offset <= half ? 0.5 : 0.0);
  const bool parallel = step == 0;
  return {parallel ? segment.from : at_least(at_most(t0, t1), segment.from),
          parallel ? segment.to : at_most(at_least(t0, t1), segment.to),
          parallel ? segment.weight * inside : segment.weight};
}

// The length of such a segment, and its first moment about the middle of the edge.
struct Sweep {
  double length, moment;
};

// For the edge of B whose outward normal is (nx, ny), given with its reciprocals.
IVYOLO_INLINE Sweep sweep(const Pair<double>& p, double nx, double ny, double inverse_nx,
                          double inverse_ny, double distance, double half_length) {
  Segment inside{-half_length, half_length, 1.0};
  inside = clip(inside, p.x + nx * distance, -ny, -inverse_ny, p.a_w);
  inside = clip(inside, p.y + ny * distance, nx, inverse_nx, p.a_h);
  const double length = at_least(inside.to - inside.from, 0.0) * inside.weight;
  return {length, length > 0 ? length * 0.5 * (inside.from + inside.to) : 0.0};
}

struct BoxGradient {
  double x, y, w, h, angle;
};

// The derivative of iou(a, b), whose value is `value`, with respect to the fields of b.
IVYOLO_INLINE BoxGradient iou_gradient(const Box<double>& a, const Box<double>& b, double value) {
  const Pair<double> p = in_frame_of(a, b, b.scale);
  const double sec = 1 / p.cos, csc = 1 / p.sin;
  const Sweep right = sweep(p, p.cos, p.sin, sec, csc, p.b_w, p.b_h);
  const Sweep left = sweep(p, -p.cos, -p.sin, -sec, -csc, p.b_w, p.b_h);
  const Sweep below = sweep(p, -p.sin, p.cos, -csc, sec, p.b_h, p.b_w);
  const Sweep above = sweep(p, p.sin, -p.cos, csc, -sec, p.b_h, p.b_w);

  const double inverse_union = (1 + value) / (4 * (p.a_w * p.a_h + p.b_w * p.b_h));
  const double grad_intersection = (1 + value) * inverse_union, grad_areas = -value * inverse_union;
  const double along_w = right.length - left.length, along_h = below.length - above.length;
  const double x = grad_intersection * (along_w * b.cos.high - along_h * b.sin.high);
  const double y = grad_intersection * (along_w * b.sin.high + along_h * b.cos.high);
  const double w = grad_intersection * 0.5 * (right.length + left.length) + grad_areas * 2 * p.b_h;
  const double h = grad_intersection * 0.5 * (below.length + above.length) + grad_areas * 2 * p.b_w;
  const double angle =
      -grad_intersection * (right.moment + left.moment + below.moment + above.moment);
  const bool meets = value > 0;
  return {meets ? x * b.scale : 0.0, meets ? y * b.scale : 0.0, meets ? w * b.scale : 0.0,
          meets ? h * b.scale : 0.0, meets ? angle : 0.0};
}

template <class T>
IVYOLO_INLINE void write_gradient(const BoxGradient& gradient, double factor, T* fields,
                                  int stride) {
  fields[0] = T(gradient.x * factor);
  fields[stride] = T(gradient.y * factor);
  fields[2 * stride] = T(gradient.w * factor);
  fields[3 * stride] = T(gradient.h * factor);
  fields[4 * stride] = T(gradient.angle * factor);
}

}  // namespace ivyolo
