/* Pasting masks, as a C99 caller sees it. */
#include "check.h"
#include "roikit.h"
#include "support.h"

static const int64_t MASKS[] = {1, 1, 2}, BOXES[] = {1, 4}, IMAGES[] = {1, 1, 6};

int main(void) {
  float mask[] = {1, 3}, box[] = {1, 0, 5, 1}, pasted[6];
  const float faded[] = {0.25f, 0.75f, 1.5f, 2.5f, 2.25f, 0.75f};
  const uint8_t expected[] = {0, 0, 1, 1, 1, 0};
  uint8_t set[6];
  int64_t shape[3];
  const roikit_tensor masks = floats(mask, 3, MASKS), boxes = floats(box, 2, BOXES),
                      output = floats(pasted, 3, IMAGES),
                      bytes = {set, ROIKIT_CPU, 0, 3, ROIKIT_UINT, 8, 1, IMAGES, NULL, 0};
  roikit_paste_masks_params p;
  roikit_paste_masks_params_init(&p, sizeof p);
  CHECK(p.rule == ROIKIT_PASTE_TORCHVISION && p.padding == 1 && p.threshold == 0);

  p.image_size[1] = 6;
  CHECK(roikit_paste_masks_output_shape(MASKS, 1, &p, shape) == ROIKIT_OK);
  CHECK(memcmp(shape, IMAGES, sizeof shape) == 0);
  CHECK(refused(roikit_paste_masks_output_shape(MASKS, 2, &p, shape), "boxes"));

#define PASTE(to, req) roikit_paste_masks(&masks, &boxes, &p, to, req, NULL)
  p.rule = 3;
  CHECK(refused(PASTE(&output, ROIKIT_WRITE), "rule"));
  CHECK(PASTE(NULL, ROIKIT_SKIP) == ROIKIT_OK);
  p.rule = ROIKIT_PASTE_DETECTRON2;
  CHECK(PASTE(&output, ROIKIT_WRITE) == ROIKIT_OK && memcmp(pasted, faded, sizeof faded) == 0);
  CHECK(PASTE(&output, ROIKIT_ADD) == ROIKIT_OK && pasted[3] == 5);
  CHECK(refused(roikit_paste_masks(&masks, NULL, &p, &output, ROIKIT_WRITE, NULL), "boxes"));

  p.threshold = 1.5;
  CHECK(PASTE(&output, ROIKIT_WRITE) == ROIKIT_INVALID_TYPE);
  CHECK(refused(PASTE(&bytes, ROIKIT_ADD), "output"));
  CHECK(PASTE(&bytes, ROIKIT_WRITE) == ROIKIT_OK && memcmp(set, expected, sizeof set) == 0);
  p.threshold = -1;
  CHECK(refused(PASTE(&bytes, ROIKIT_WRITE), "threshold"));
  p.threshold = 1.5;
  p.padding = -1;
  CHECK(refused(PASTE(&bytes, ROIKIT_WRITE), "padding"));
  return 0;
}
