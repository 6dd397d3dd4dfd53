#include <iostream>
#include <vector>

#include "roikit.hpp"

int main() {
  std::vector<float> map(6 * 6), out(2 * 2);
  for (int i = 0; i < 6 * 6; i++) map[i] = 10 * (i / 6) + i % 6;
  const float box[] = {0, 1, 1, 3, 3};  // image, x1, y1, x2, y2

  roikit::RoiAlignParams params;
  params.pooled_size[0] = params.pooled_size[1] = 2;
  params.aligned = true;
  const roikit::View<const float, 4> data(map.data(), {1, 1, 6, 6});
  const roikit::View<const float, 2> rois(box, {1, 5});
  const auto shape = roikit::roi_align_output_shape(data.shape(), 1, params);
  roikit::roi_align(data, rois, params, roikit::View<float, 4>(out.data(), shape));
  std::cout << out[0] << ' ' << out[1] << ' ' << out[2] << ' ' << out[3] << '\n';  // 11 12 21 22
}
