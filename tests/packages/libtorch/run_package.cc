// run_package PACKAGE INPUTS OUTPUT: runs an AOTInductor package on a saved list of tensors.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iterator>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  std::ifstream file(argv[2], std::ios::binary);
  const std::vector<char> saved(std::istreambuf_iterator<char>(file), {});
  const c10::IValue list = torch::jit::pickle_load(saved);
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& each : list.toListRef()) inputs.push_back(each.toTensor());

  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const std::vector<char> result = torch::jit::pickle_save(model.run(inputs).at(0));
  std::ofstream(argv[3], std::ios::binary).write(result.data(), std::ssize(result));
}
