// Runs an exported library on TVM's C++ runtime: driver LIBRARY RUNS INPUT_NAME...
// In the current folder, input i is read from input<i> and output i is written to output<i>.
// The last run lies between two calls of getppid, which an instruction counter can see.
#include <tvm/runtime/module.h>
#include <tvm/runtime/ndarray.h>
#include <tvm/runtime/packed_func.h>
#include <unistd.h>

#include <fstream>
#include <string>

using namespace tvm::runtime;

int main(int argc, char** argv) {
  Module executor = Module::LoadFromFile(argv[1]).GetFunction("default")(DLDevice{kDLCPU, 0});
  PackedFunc run = executor.GetFunction("run");
  for (int left = std::stoi(argv[2]); left > 0; --left) {
    for (int i = 3; i < argc; ++i) {
      NDArray input = executor.GetFunction("get_input")(std::string(argv[i]));
      std::ifstream file("input" + std::to_string(i - 3), std::ios::binary);
      if (!file.read(static_cast<char*>(input->data), GetDataSize(*input.operator->()))) return 1;
    }
    getppid();
    run();
    getppid();
  }
  int outputs = executor.GetFunction("get_num_outputs")();
  for (int i = 0; i < outputs; ++i) {
    NDArray output = executor.GetFunction("get_output")(i);
    std::ofstream file("output" + std::to_string(i), std::ios::binary);
    file.write(static_cast<char*>(output->data), GetDataSize(*output.operator->()));
  }
  std::ofstream("maps") << std::ifstream("/proc/self/maps").rdbuf();
}
