// Runs an exported library on TVM's C++ runtime: driver LIBRARY FOLDER INPUT_NAME...
// Input i is read from FOLDER/input<i> and output i is written to FOLDER/output<i>, as raw bytes.
#include <tvm/runtime/module.h>
#include <tvm/runtime/ndarray.h>
#include <tvm/runtime/packed_func.h>

#include <fstream>
#include <string>

using namespace tvm::runtime;

int main(int argc, char** argv) {
  std::string folder = argv[2];
  Module executor = Module::LoadFromFile(argv[1]).GetFunction("default")(DLDevice{kDLCPU, 0});
  for (int i = 3; i < argc; ++i) {
    NDArray input = executor.GetFunction("get_input")(std::string(argv[i]));
    std::ifstream file(folder + "/input" + std::to_string(i - 3), std::ios::binary);
    if (!file.read(static_cast<char*>(input->data), GetDataSize(*input.operator->()))) return 1;
  }
  executor.GetFunction("run")();
  int outputs = executor.GetFunction("get_num_outputs")();
  for (int i = 0; i < outputs; ++i) {
    NDArray output = executor.GetFunction("get_output")(i);
    std::ofstream file(folder + "/output" + std::to_string(i), std::ios::binary);
    file.write(static_cast<char*>(output->data), GetDataSize(*output.operator->()));
  }
}
