/* NMS and the overlap of rotated boxes, as a C99 caller sees them. */
#include <math.h>

#include "check.h"
#include "roikit.h"
#include "support.h"

static const int64_t ONE[] = {1}, TWO[] = {2}, UPRIGHT[] = {2, 4}, ROTATED[] = {2, 5};

static roikit_tensor integers(int64_t *values, const int64_t *shape) {
  roikit_tensor t = {values, ROIKIT_CPU, 0, 1, ROIKIT_INT, 64, 1, shape, NULL, 0};
  return t;
}

int main(void) {
  /* The IoU is 1/2, or 2/3 with an offset. */
  float corners[] = {0, 0, 1, 1, 0, 0, 2, 1}, confidence[] = {0.5f, 1}, results[2];
  int64_t labels[] = {7, 8}, kept[2], number;
  const roikit_tensor boxes = floats(corners, 2, UPRIGHT), scores = floats(confidence, 1, TWO),
                      output = floats(results, 1, TWO), classes = integers(labels, TWO),
                      indices = integers(kept, TWO), first = integers(kept, ONE),
                      count = integers(&number, ONE);
  size_t bytes = 1;
  CHECK(roikit_nms_workspace_size(&boxes, &bytes) == ROIKIT_OK && bytes == 0);
  CHECK(refused(roikit_nms_workspace_size(&boxes, NULL), "workspace_size"));
  CHECK(refused(roikit_nms_rotated_workspace_size(&boxes, &bytes), "boxes: has shape [2, 4]"));

  roikit_nms_params p;
  roikit_nms_params_init(&p, sizeof p);
  CHECK(p.iou_threshold == 0.5 && p.score_threshold == -INFINITY);
#define NMS(classes, indices, count) roikit_nms(&boxes, &scores, classes, &p, indices, count, NULL)
  CHECK(NMS(NULL, &indices, &count) == ROIKIT_OK && number == 2 && kept[0] == 1 && kept[1] == 0);
  CHECK(NMS(NULL, &first, &count) == ROIKIT_OK && number == 1 && kept[1] == 0);
  p.offset = 1;
  CHECK(NMS(NULL, &indices, &count) == ROIKIT_OK && number == 1 && kept[1] == -1);
  CHECK(NMS(&classes, &indices, &count) == ROIKIT_OK && number == 2);
  p.score_threshold = 0.5;
  CHECK(NMS(&classes, &indices, &count) == ROIKIT_OK && number == 1);
  CHECK(refused(NMS(NULL, NULL, &count), "indices: is a null pointer"));
  CHECK(refused(NMS(NULL, &indices, NULL), "count: is a null pointer"));
  CHECK(refused(NMS(NULL, &indices, &first), "indices: overlaps count"));
  CHECK(refused(NMS(&classes, &classes, &count), "indices: overlaps classes"));
  p.offset = 2;
  CHECK(refused(NMS(NULL, &indices, &count), "offset: is 2"));

  roikit_soft_nms_params soft;
  roikit_soft_nms_params_init(&soft, sizeof soft);
#define SOFT(new_scores) \
  roikit_soft_nms(&boxes, &scores, NULL, &soft, &indices, &count, new_scores, NULL)
  CHECK(SOFT(&output) == ROIKIT_OK && number == 2 && results[0] == 1 && results[1] == 0.25f);
  soft.method = ROIKIT_SOFT_NMS_HARD;
  CHECK(SOFT(&output) == ROIKIT_OK && number == 1 && results[1] == 0);
  soft.method = ROIKIT_SOFT_NMS_GAUSSIAN;
  soft.sigma = 0.25;
  CHECK(SOFT(&output) == ROIKIT_OK && fabs(results[1] - 0.5 * exp(-1)) < 1e-6);
  CHECK(refused(SOFT(&scores), "new_scores: overlaps scores"));
  soft.method = 3;
  CHECK(refused(SOFT(&output), "method: is 3"));

  /* A speck, and a bar that covers it if its angle is in radians and clockwise. */
  float turned[] = {3, 3, 1, 1, 0, 0, 0, 12, 2, 0.785f};
  float swapped[] = {0, 0, 12, 2, 0.785f, 3, 3, 1, 1, 0};
  const roikit_tensor rotated = floats(turned, 2, ROTATED), others = floats(swapped, 2, ROTATED);
  roikit_nms_rotated_params r;
  roikit_nms_rotated_params_init(&r, sizeof r);
  r.iou_threshold = 0.01;
  r.radians = 1;
  for (r.clockwise = 0; r.clockwise < 2; r.clockwise++) {
    CHECK(roikit_nms_rotated(&rotated, &scores, NULL, &r, &indices, &count, NULL) == ROIKIT_OK);
    CHECK(number == 2 - r.clockwise);
  }

  roikit_box_iou_rotated_params pairs;
  roikit_box_iou_rotated_params_init(&pairs, sizeof pairs);
#define IOU(req) roikit_box_iou_rotated(&rotated, &others, &pairs, &output, req, NULL)
  CHECK(refused(IOU(ROIKIT_WRITE), "output: has shape [2], expected [2, 2]"));
  pairs.aligned = pairs.over_first = pairs.radians = pairs.clockwise = 1;
  CHECK(IOU(ROIKIT_WRITE) == ROIKIT_OK && results[0] == 1 && fabs(results[1] - 1. / 24) < 1e-6);
  CHECK(IOU(ROIKIT_ADD) == ROIKIT_OK && IOU(ROIKIT_SKIP) == ROIKIT_OK && results[0] == 2);
  return 0;
}
