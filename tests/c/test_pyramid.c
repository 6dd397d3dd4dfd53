/* The pyramid's lists and null arguments, as a C99 caller sees them. */
#include "check.h"
#include "roikit.h"
#include "support.h"

static const int64_t PIXEL[] = {1, 1, 1, 1}, ROIS[] = {2, 4}, POOLED[] = {2, 1, 1, 1};

int main(void) {
  /* Three maps of one pixel, and boxes of side 2 and 1 for the second map and the first. */
  const double scales[] = {1, 0.5, 0.25};
  float pixels[] = {10, 20, 30}, boxes[] = {0, 0, 2, 2, 0, 0, 1, 1}, pooled[2];
  const roikit_tensor a = floats(pixels, 4, PIXEL), b = floats(pixels + 1, 4, PIXEL),
                      c = floats(pixels + 2, 4, PIXEL), rois = floats(boxes, 2, ROIS),
                      output = floats(pooled, 4, POOLED);
  const roikit_tensor *maps[] = {&a, &b, &c};
  const int32_t reqs[] = {ROIKIT_ADD, ROIKIT_SKIP, ROIKIT_WRITE};
  roikit_multi_scale_roi_align_params p;
  roikit_multi_scale_roi_align_params_init(&p, sizeof p);
  CHECK(p.canonical_scale == 224 && p.canonical_level == 4);

#define FORWARD(data) roikit_multi_scale_roi_align(data, &rois, NULL, &p, &output, ROIKIT_WRITE, NULL)
#define BACKWARD(grads, reqs)                                                              \
  roikit_multi_scale_roi_align_backward(&output, NULL, &rois, NULL, &p, grads, reqs, NULL, \
                                        ROIKIT_SKIP, NULL)
  CHECK(refused(FORWARD(maps), "num_maps"));
  p.num_maps = 3;
  CHECK(refused(FORWARD(maps), "spatial_scales"));
  p.spatial_scales = scales;
  p.canonical_scale = 2;
  p.canonical_level = 1;
  CHECK(refused(FORWARD(NULL), "data"));
  CHECK(FORWARD(maps) == ROIKIT_OK && pooled[0] == 20 && pooled[1] == 10);

  pooled[0] = 1;
  pooled[1] = 2;
  CHECK(refused(BACKWARD(NULL, NULL), "grad_data"));
  CHECK(BACKWARD(maps, reqs) == ROIKIT_OK);
  CHECK(pixels[0] == 12 && pixels[1] == 20 && pixels[2] == 0);

  maps[0] = NULL;
  CHECK(refused(FORWARD(maps), "data[0]"));
  CHECK(BACKWARD(maps, NULL) == ROIKIT_OK && pixels[0] == 12 && pixels[1] == 1);
  maps[2] = &b;
  CHECK(refused(BACKWARD(maps, NULL), "grad_data[1]: overlaps grad_data[2]"));
  return 0;
}
