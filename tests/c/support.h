/* Dense tensors and refusals, for the C programs. */
#ifndef ROIKIT_TEST_SUPPORT_H
#define ROIKIT_TEST_SUPPORT_H

#include <string.h>

#include "roikit.h"

static inline roikit_tensor floats(float *values, int ndim, const int64_t *shape) {
  roikit_tensor t = {values, ROIKIT_CPU, 0, ndim, ROIKIT_FLOAT, 32, 1, shape, NULL, 0};
  return t;
}

static inline int refused(roikit_status status, const char *words) {
  return status == ROIKIT_INVALID_ARGUMENT && strstr(roikit_last_error(), words);
}

#endif
