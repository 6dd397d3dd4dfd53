/* Unloads the shared library after a call on several threads, which outlive the call. */
#define _POSIX_C_SOURCE 200809L

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#include "check.h"
#include "roikit.h"

enum { CHANNELS = 128, SIDE = 32, BOXES = 200, BINS = 7 };

static float map[CHANNELS * SIDE * SIDE], rois[BOXES * 4], pooled[BOXES * CHANNELS * BINS * BINS];
static int num_threads = 4;

static roikit_tensor floats(float* data, int32_t ndim, const int64_t* shape) {
  const roikit_tensor tensor = {data, ROIKIT_CPU, 0, ndim, ROIKIT_FLOAT, 32, 1, shape, NULL, 0};
  return tensor;
}

static int count_threads(void) {
  DIR* tasks = opendir("/proc/self/task");
  int count = -2; /* "." and ".." */
  CHECK(tasks);
  while (readdir(tasks)) ++count;
  closedir(tasks);
  return count;
}

/* Its thread ends after the library is closed, and only then frees the scratch that it kept. */
static void* load_call_and_unload(void* path) {
  const int64_t map_shape[] = {1, CHANNELS, SIDE, SIDE}, rois_shape[] = {BOXES, 4};
  const int64_t pooled_shape[] = {BOXES, CHANNELS, BINS, BINS};
  const roikit_tensor data = floats(map, 4, map_shape), boxes = floats(rois, 2, rois_shape);
  const roikit_tensor output = floats(pooled, 4, pooled_shape);
  const roikit_roi_align_params params = {sizeof params, {BINS, BINS}, 1, 2, 0, 0, ROIKIT_AVG, 0};
  const roikit_options options = {.size = sizeof options, .num_threads = num_threads};
  roikit_status (*roi_align)(const roikit_tensor*, const roikit_tensor*,
                             const roikit_roi_align_params*, const roikit_tensor*, int32_t,
                             const roikit_options*);
  void* library = dlopen(path, RTLD_NOW);
  CHECK(library);
  *(void**)&roi_align = dlsym(library, "roikit_roi_align");
  CHECK(roi_align && roi_align(&data, &boxes, &params, &output, ROIKIT_ADD, &options) == ROIKIT_OK);
  CHECK(dlclose(library) == 0);
  return NULL;
}

int main(int argc, char** argv) {
  const struct timespec pause = {0, 5 * 1000 * 1000};
  int threads = 0;
  CHECK(argc == 2 && !dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));
  for (int i = 0; i < CHANNELS * SIDE * SIDE; ++i) map[i] = 1;
  for (int i = 0; i < BOXES * 4; ++i) rois[i] = i % 4 < 2 ? 0 : 28;
  for (int turn = 1; turn <= 10; ++turn) {
    pthread_t caller;
    CHECK(pthread_create(&caller, NULL, load_call_and_unload, argv[1]) == 0);
    CHECK(pthread_join(caller, NULL) == 0);
    CHECK(pooled[0] == turn);
    nanosleep(&pause, NULL);
    if (turn == 1) threads = count_threads();
  }
  /* The pool was started, and not once for each load. The latest caller may still be listed. */
  CHECK(threads > 2 && count_threads() <= threads + 1);

  /* More threads join the first, and the leak checker must be able to reach them all. */
  num_threads = 16;
  load_call_and_unload(argv[1]);
  CHECK(count_threads() > threads + 1);
  return 0;
}
