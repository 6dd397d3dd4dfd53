/* Runs a model once in ONNX Runtime: run_onnx_model MODEL [CUSTOM_OP_LIBRARY]
 *
 * Inputs are read from the files input0, input1, ... and outputs are written to output0, ..., as
 * raw float32 or int64. The outputs' types go to standard output, and the run's log to standard
 * error. A failure prints its message and exits with its code.
 */
#include <onnxruntime_c_api.h>

#include "check.h"

enum { MOST_TENSORS = 8, MOST_DIMENSIONS = 8 };

static const OrtApi *ort;

static void require(OrtStatus *status) {
  if (status) {
    puts(ort->GetErrorMessage(status));
    exit((int)ort->GetErrorCode(status));
  }
}

/* Reads or writes the elements of `value` in the file named `stem` and `index`. */
static void transfer(OrtValue *value, const char *stem, size_t index, int writing) {
  char path[64];
  snprintf(path, sizeof path, "%s%zu", stem, index);
  OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  size_t count;
  void *data;
  require(ort->GetTensorTypeAndShape(value, &info));
  require(ort->GetTensorElementType(info, &type));
  require(ort->GetTensorShapeElementCount(info, &count));
  require(ort->GetTensorMutableData(value, &data));
  ort->ReleaseTensorTypeAndShapeInfo(info);

  int is_float = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  CHECK(is_float || type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
  size_t size = is_float ? sizeof(float) : sizeof(int64_t);
  FILE *file = fopen(path, writing ? "wb" : "rb");
  CHECK(file);
  if (writing) {
    CHECK(fwrite(data, size, count, file) == count);
    puts(is_float ? "float32" : "int64");
  } else {
    CHECK(fread(data, size, count, file) == count);
  }
  CHECK(fclose(file) == 0);
}

/* A tensor of the type and shape that the model declares. */
static OrtValue *new_input(OrtSession *session, OrtAllocator *allocator, size_t index) {
  OrtTypeInfo *declared;
  const OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  size_t rank;
  int64_t shape[MOST_DIMENSIONS];
  OrtValue *value;
  require(ort->SessionGetInputTypeInfo(session, index, &declared));
  require(ort->CastTypeInfoToTensorInfo(declared, &info));
  require(ort->GetTensorElementType(info, &type));
  require(ort->GetDimensionsCount(info, &rank));
  CHECK(rank <= MOST_DIMENSIONS);
  require(ort->GetDimensions(info, shape, rank));
  require(ort->CreateTensorAsOrtValue(allocator, shape, rank, type, &value));
  ort->ReleaseTypeInfo(declared);
  return value;
}

static void run(OrtSession *session) {
  OrtAllocator *allocator;
  size_t input_count;
  size_t output_count;
  require(ort->GetAllocatorWithDefaultOptions(&allocator));
  require(ort->SessionGetInputCount(session, &input_count));
  require(ort->SessionGetOutputCount(session, &output_count));
  CHECK(input_count <= MOST_TENSORS && output_count <= MOST_TENSORS);

  char *input_names[MOST_TENSORS];
  char *output_names[MOST_TENSORS];
  OrtValue *inputs[MOST_TENSORS];
  OrtValue *outputs[MOST_TENSORS] = {NULL};
  for (size_t i = 0; i < input_count; i++) {
    require(ort->SessionGetInputName(session, i, allocator, &input_names[i]));
    inputs[i] = new_input(session, allocator, i);
    transfer(inputs[i], "input", i, 0);
  }
  for (size_t i = 0; i < output_count; i++) {
    require(ort->SessionGetOutputName(session, i, allocator, &output_names[i]));
  }

  OrtRunOptions *options;
  require(ort->CreateRunOptions(&options));
  require(ort->RunOptionsSetRunLogSeverityLevel(options, ORT_LOGGING_LEVEL_VERBOSE));
  require(ort->Run(session, options, (const char *const *)input_names,
                   (const OrtValue *const *)inputs, input_count, (const char *const *)output_names,
                   output_count, outputs));
  ort->ReleaseRunOptions(options);

  for (size_t i = 0; i < output_count; i++) {
    transfer(outputs[i], "output", i, 1);
    ort->ReleaseValue(outputs[i]);
    require(ort->AllocatorFree(allocator, output_names[i]));
  }
  for (size_t i = 0; i < input_count; i++) {
    ort->ReleaseValue(inputs[i]);
    require(ort->AllocatorFree(allocator, input_names[i]));
  }
}

int main(int argc, char **argv) {
  CHECK(argc == 2 || argc == 3);
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *session;
  require(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "test", &env));
  require(ort->DisableTelemetryEvents(env));
  require(ort->CreateSessionOptions(&options));
  if (argc == 3) {
    require(ort->RegisterCustomOpsLibrary_V2(options, argv[2]));
  }
  require(ort->CreateSession(env, argv[1], options, &session));
  ort->ReleaseSessionOptions(options);
  run(session);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
