#include "cpu/boxes/box_block.h"

namespace ivyolo::cpu {

template <class T>
void iou_with_block(const Box<T>& box, const BoxBlock<T>& others, T* out) {
  vectorised([&] {
    const Box<T> first = box;
    IVYOLO_FOR_LANES(lane, kLanes) out[lane] = iou(first, others[lane]);
  });
}

template <class T>
void iou_by_lane(const BoxBlock<T>& a, const BoxBlock<T>& b, T* out) {
  vectorised([&] {
    IVYOLO_FOR_LANES(lane, kLanes) out[lane] = iou(a[lane], b[lane]);
  });
}

template void iou_with_block(const Box<float>&, const BoxBlock<float>&, float*);
template void iou_with_block(const Box<double>&, const BoxBlock<double>&, double*);
template void iou_by_lane(const BoxBlock<float>&, const BoxBlock<float>&, float*);
template void iou_by_lane(const BoxBlock<double>&, const BoxBlock<double>&, double*);

}  // namespace ivyolo::cpu
