"""Running a library on the graph executor."""

from typing import Any

import numpy as np
import tvm
from tvm.contrib.graph_executor import GraphModule

from tvm_ext.ir.modules import Arrays


def run_library(library: Any, inputs: Arrays) -> list[np.ndarray]:
    """The outputs of what `build`, `relay.build` or `load_module` returned, on this CPU."""
    return run_executor(GraphModule(library["default"](tvm.cpu())), inputs)


def run_executor(executor: GraphModule, inputs: Arrays) -> list[np.ndarray]:
    """The outputs of one run. Inputs that compiling has dropped are ignored."""
    for name, array in inputs.items():
        if executor.get_input_index(name) >= 0:
            executor.set_input(name, array)
    executor.run()
    return [executor.get_output(n).numpy() for n in range(executor.get_num_outputs())]
