// Runs a saved model through MXNet's C predict API, with no Python.
//
//   predict SYMBOL PARAMETERS COLUMNS [LIBRARY] < inputs > output
//
// The inputs are float32: `data` of shape (2, 5, 11, 13), then `rois` of shape (6, COLUMNS).

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// It needs the headers above.
#include <mxnet/c_predict_api.h>

// As mxnet/c_api.h declares it.
int MXLoadLib(const char* path, unsigned verbose);

enum { kCpu = 1, kCapacity = 1 << 16 };

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "%s\n", MXGetLastError());
  exit(1);
}

// The bytes after the file's stay zero.
static int read_file(const char* path, char* bytes) {
  FILE* file = fopen(path, "rb");
  if (!file) exit(2);
  const size_t size = fread(bytes, 1, kCapacity - 1, file);
  fclose(file);
  return (int)size;
}

static void set_input(PredictorHandle predictor, const char* name, uint32_t size) {
  static float values[kCapacity];
  if (fread(values, sizeof(float), size, stdin) != size) exit(2);
  check(MXPredSetInput(predictor, name, values, size));
}

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  if (argc > 4) check(MXLoadLib(argv[4], 0));

  static char symbol[kCapacity];
  static char parameters[kCapacity];
  read_file(argv[1], symbol);
  const int parameter_bytes = read_file(argv[2], parameters);
  const uint32_t columns = (uint32_t)atoi(argv[3]);
  const char* names[] = {"data", "rois"};
  const uint32_t starts[] = {0, 4, 6};
  const uint32_t sizes[] = {2, 5, 11, 13, 6, columns};
  PredictorHandle predictor;
  check(MXPredCreate(symbol, parameters, parameter_bytes, kCpu, 0, 2, names, starts, sizes,
                     &predictor));
  set_input(predictor, "data", 2 * 5 * 11 * 13);
  set_input(predictor, "rois", 6 * columns);
  check(MXPredForward(predictor));

  uint32_t* shape;
  uint32_t rank;
  check(MXPredGetOutputShape(predictor, 0, &shape, &rank));
  uint32_t size = 1;
  for (uint32_t axis = 0; axis < rank; ++axis) size *= shape[axis];
  static float output[kCapacity];
  check(MXPredGetOutput(predictor, 0, output, size));
  fwrite(output, sizeof(float), size, stdout);
  check(MXPredFree(predictor));
  return 0;
}
