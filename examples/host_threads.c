/* Runs roikit on the host's threads, here OpenMP's, through each of the two callbacks. */
#include <stdio.h>

#include "roikit.h"

/* OpenMP runtimes export this, and it is what `options.parallel` expects. */
void GOMP_parallel(void (*body)(void *), void *data, unsigned num_threads, unsigned flags);

/* `context` is the host's own: a TBB arena, say. Here it counts the loops. */
static void parallel_for(void *context, size_t count, void (*task)(void *, size_t), void *data) {
  ++*(int *)context;
#pragma omp parallel for
  for (size_t index = 0; index < count; index++) task(data, index);
}

enum { CHANNELS = 256, SIDE = 32, BOXES = 100, BINS = 7 };
static float map[CHANNELS * SIDE * SIDE], boxes[BOXES * 4], out[BOXES * CHANNELS * BINS * BINS];

static roikit_status add_pooled(const roikit_options *options) {
  const int64_t map_shape[] = {1, CHANNELS, SIDE, SIDE}, boxes_shape[] = {BOXES, 4};
  const int64_t out_shape[] = {BOXES, CHANNELS, BINS, BINS};
  roikit_tensor data = {map, ROIKIT_CPU, 0, 4, ROIKIT_FLOAT, 32, 1, map_shape, NULL, 0};
  roikit_tensor rois = {boxes, ROIKIT_CPU, 0, 2, ROIKIT_FLOAT, 32, 1, boxes_shape, NULL, 0};
  roikit_tensor output = {out, ROIKIT_CPU, 0, 4, ROIKIT_FLOAT, 32, 1, out_shape, NULL, 0};
  roikit_roi_align_params params;
  roikit_roi_align_params_init(&params, sizeof params);
  params.pooled_size[0] = params.pooled_size[1] = BINS;
  return roikit_roi_align(&data, &rois, &params, &output, ROIKIT_ADD, options);
}

int main(void) {
  for (int i = 0; i < CHANNELS * SIDE * SIDE; i++) map[i] = 1;
  for (int i = 0; i < BOXES * 4; i++) boxes[i] = i % 4 < 2 ? 0 : 28;

  roikit_options team, loop;
  roikit_options_init(&team, sizeof team);
  team.num_threads = 2;
  team.parallel = GOMP_parallel;

  int loops = 0;
  roikit_options_init(&loop, sizeof loop);
  loop.num_threads = 2;
  loop.parallel_for = parallel_for;
  loop.parallel_context = &loops;

  if (add_pooled(&team) != ROIKIT_OK || add_pooled(&loop) != ROIKIT_OK) {
    fprintf(stderr, "%s\n", roikit_last_error());
    return 1;
  }
  printf("%g, %s\n", out[0], loops > 0 ? "on the host's threads" : "alone");
  return 0;
}
