// Reading and checking the rows of a tensor of boxes.
#pragma once

#include "taps.cuh"

// Beyond this, a float cannot tell neighbouring pixels apart.
constexpr int MAX_COORDINATE = 1 << 24;

// Sets the header and the unscaled corners, and tells whether the row is neither padding nor bad.
template <class Real>
DEVICE bool read_row(const View& rois, i64 row, i64 images, Real scale, BoxHeader<Real>& box,
                     Real (&corner)[4]) {
  box.image = NO_IMAGE;
  const int first = int(rois.size[1]) - 4;
  const double image = first ? load_any<double>(rois, row, 0) : 0;
  const bool whole = image - trunc(image) == 0;
  if (whole && image < 0) return false;

  bool good = whole && image < double(images);
  UNROLL
  for (int i = 0; i < 4; ++i) {
    corner[i] = load_any<Real>(rois, row, first + i);
    good = good && fabs(corner[i] * scale) <= Real(MAX_COORDINATE);
  }
  if (good) {
    box.image = i64(image);
  } else {
    box.fill = Real(__uint_as_float(0x7fc00000));
  }
  return good;
}
