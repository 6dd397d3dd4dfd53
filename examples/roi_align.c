#include <stdio.h>

#include "roikit.h"

int main(void) {
  float map[6][6], box[5] = {0, 1, 1, 3, 3}, out[2][2]; /* box: image, x1, y1, x2, y2 */
  for (int y = 0; y < 6; y++)
    for (int x = 0; x < 6; x++) map[y][x] = 10 * y + x;

  const int64_t map_shape[] = {1, 1, 6, 6}, box_shape[] = {1, 5}, out_shape[] = {1, 1, 2, 2};
  roikit_tensor data = {map, ROIKIT_CPU, 0, 4, ROIKIT_FLOAT, 32, 1, map_shape, NULL, 0};
  roikit_tensor rois = {box, ROIKIT_CPU, 0, 2, ROIKIT_FLOAT, 32, 1, box_shape, NULL, 0};
  roikit_tensor output = {out, ROIKIT_CPU, 0, 4, ROIKIT_FLOAT, 32, 1, out_shape, NULL, 0};

  roikit_roi_align_params params;
  roikit_roi_align_params_init(&params, sizeof params);
  params.pooled_size[0] = params.pooled_size[1] = 2;
  params.aligned = 1;
  if (roikit_roi_align(&data, &rois, &params, &output, ROIKIT_WRITE, NULL) != ROIKIT_OK) {
    fprintf(stderr, "%s\n", roikit_last_error());
    return 1;
  }
  printf("%g %g %g %g\n", out[0][0], out[0][1], out[1][0], out[1][1]); /* 11 12 21 22 */
  return 0;
}
