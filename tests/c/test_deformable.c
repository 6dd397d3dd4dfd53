/* Both deformable operators and their optional arguments, as a C99 caller sees them. */
#include "check.h"
#include "roikit.h"
#include "support.h"

static const int64_t MAP[] = {1, 1, 2, 2}, PIXEL[] = {1, 1, 1, 1}, MOVES[] = {1, 2, 1, 1};

/* One tap, moved to a half of the way down and a quarter of the way across, where the map is 3. */
static void convolution(void) {
  const int64_t one = 1;
  float pixels[] = {0, 2, 5, 7}, moves[] = {0.5f, 0.25f}, w = 4, b = 10, m = 0.5f, out = 0;
  float by_pixels[4], by_moves[2], by_w = 100, by_b = 0, by_m = 0;
  const roikit_tensor data = floats(pixels, 4, MAP), grad_data = floats(by_pixels, 4, MAP),
                      offset = floats(moves, 4, MOVES), grad_offset = floats(by_moves, 4, MOVES),
                      weight = floats(&w, 4, PIXEL), grad_weight = floats(&by_w, 4, PIXEL),
                      bias = floats(&b, 1, &one), grad_bias = floats(&by_b, 1, &one),
                      mask = floats(&m, 4, PIXEL), grad_mask = floats(&by_m, 4, PIXEL),
                      output = floats(&out, 4, PIXEL);
  int64_t shape[4];
  size_t bytes = 1;
  roikit_deform_conv2d_params p;
  roikit_deform_conv2d_params_init(&p, sizeof p);

#define CONVOLVE(offset, bias, mask) \
  roikit_deform_conv2d(&data, offset, &weight, bias, mask, &p, &output, ROIKIT_WRITE, NULL)
  CHECK(refused(CONVOLVE(&offset, NULL, NULL), "offset") && out == 0);
  p.stride[0] = p.stride[1] = 2;
  CHECK(roikit_deform_conv2d_output_shape(MAP, PIXEL, &p, shape) == ROIKIT_OK);
  CHECK(memcmp(shape, PIXEL, sizeof shape) == 0);
  CHECK(roikit_deform_conv2d_workspace_size(&data, &offset, &weight, &p, 1, &bytes) == ROIKIT_OK);
  CHECK(bytes == 0);
  CHECK(refused(CONVOLVE(NULL, NULL, NULL), "offset"));
  CHECK(CONVOLVE(&offset, NULL, NULL) == ROIKIT_OK && out == 12);
  CHECK(CONVOLVE(&offset, &bias, &mask) == ROIKIT_OK && out == 16);

  out = 2;
  CHECK(roikit_deform_conv2d_backward(&output, &data, &offset, &weight, NULL, &mask, &p, &grad_data,
                                      ROIKIT_WRITE, &grad_offset, ROIKIT_WRITE, &grad_weight,
                                      ROIKIT_ADD, &grad_bias, ROIKIT_WRITE, &grad_mask,
                                      ROIKIT_WRITE, NULL) == ROIKIT_OK);
  CHECK(by_pixels[0] == 1.5 && by_pixels[1] == 0.5 && by_pixels[2] == 1.5 && by_pixels[3] == 0.5);
  CHECK(by_moves[0] == 20 && by_moves[1] == 8 && by_w == 103 && by_b == 2 && by_m == 24);
}

/* One sample, at (-0.5, -0.5) in a box of side 2, which the offsets move to x = 0.25, y = 0.5. */
static void pooling(void) {
  const int64_t row[] = {1, 4};
  float pixels[] = {1, 5, 9, 13}, box[] = {0, 0, 1, 1}, moves[] = {0.75f, 1}, out = 0;
  float by_pixels[4], by_moves[2];
  const roikit_tensor data = floats(pixels, 4, MAP), grad_data = floats(by_pixels, 4, MAP),
                      offset = floats(moves, 4, MOVES), grad_offset = floats(by_moves, 4, MOVES),
                      rois = floats(box, 2, row), output = floats(&out, 4, PIXEL);
  int64_t shape[4];
  roikit_deform_psroi_pool_params p;
  roikit_deform_psroi_pool_params_init(&p, sizeof p);
  p.pooled_size[0] = p.pooled_size[1] = 1;
  CHECK(roikit_deform_psroi_pool_output_shape(MAP, 1, &p, shape) == ROIKIT_OK);
  CHECK(memcmp(shape, PIXEL, sizeof shape) == 0);

#define POOL(offset) roikit_deform_psroi_pool(&data, &rois, offset, &p, &output, ROIKIT_WRITE, NULL)
#define UNPOOL(data)                                                                              \
  roikit_deform_psroi_pool_backward(&output, data, &rois, &offset, &p, &grad_data, ROIKIT_WRITE, \
                                    NULL, ROIKIT_SKIP, &grad_offset, ROIKIT_WRITE, NULL)
  CHECK(POOL(NULL) == ROIKIT_OK && out == 1);
  CHECK(refused(POOL(&offset), "trans_std") && refused(UNPOOL(&data), "trans_std"));
  p.trans_std = 0;
  CHECK(POOL(&offset) == ROIKIT_OK && out == 1);
  p.trans_std = 0.5;
  CHECK(POOL(&offset) == ROIKIT_OK && out == 6);

  out = 8;
  CHECK(refused(UNPOOL(NULL), "data"));
  CHECK(UNPOOL(&data) == ROIKIT_OK && by_moves[0] == 32 && by_moves[1] == 64);
  CHECK(by_pixels[0] == 3 && by_pixels[1] == 1 && by_pixels[2] == 3 && by_pixels[3] == 1);
}

/* A skipped forward call looks at nothing else, whichever operator it is. */
static void skipping(void) {
  CHECK(roikit_roi_align(NULL, NULL, NULL, NULL, ROIKIT_SKIP, NULL) == ROIKIT_OK);
  CHECK(roikit_roi_align_rotated(NULL, NULL, NULL, NULL, ROIKIT_SKIP, NULL) == ROIKIT_OK);
  CHECK(roikit_multi_scale_roi_align(NULL, NULL, NULL, NULL, NULL, ROIKIT_SKIP, NULL) == ROIKIT_OK);
  CHECK(roikit_crop_and_resize(NULL, NULL, NULL, NULL, NULL, ROIKIT_SKIP, NULL) == ROIKIT_OK);
  CHECK(roikit_deform_psroi_pool(NULL, NULL, NULL, NULL, NULL, ROIKIT_SKIP, NULL) == ROIKIT_OK);
  CHECK(roikit_deform_conv2d(NULL, NULL, NULL, NULL, NULL, NULL, NULL, ROIKIT_SKIP, NULL) ==
        ROIKIT_OK);
}

int main(void) {
  skipping();
  convolution();
  pooling();
  return 0;
}
