// Reading and checking the rows of a tensor of boxes.
#pragma once

#include "taps.cuh"

// Sets the header and the first four of the `columns` that follow any image, unscaled. Tells whether
// the row is neither padding nor bad.
template <class Real>
DEVICE bool read_row(const View& rois, i64 row, i64 images, Real scale, BoxHeader<Real>& box,
                     Real (&corner)[4], int columns = 4) {
  box.image = NO_IMAGE;
  const int first = int(rois.size[1]) - columns;
  const double image = first ? load_any<double>(rois, row, 0) : 0;
  const bool whole = image - trunc(image) == 0;
  if (whole && image < 0) return false;

  bool good = whole && image < double(images);
  UNROLL
  for (int i = 0; i < 4; ++i) {
    corner[i] = load_any<Real>(rois, row, first + i);
    good = good && is_coordinate(corner[i] * scale);
  }
  if (good) {
    box.image = i64(image);
  } else {
    box.spoil();
  }
  return good;
}
