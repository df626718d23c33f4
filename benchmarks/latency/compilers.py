"""Compiling one model in a fresh process, by tvm_ext or by stock TVM.

python -m benchmarks.latency.compilers MODEL ENGINE FOLDER [TARGET]
"""

import json
import math
import sys
import time
import types
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relay

import tvm_ext
from benchmarks.models.catalogue import MODELS, Model
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.ir.graph import Graph, Node
from tvm_ext.support import stock
from tvm_ext.support.target import resolve_target

_SHARING = [f"tvm_ext.transform.{name}" for name in ("ShareViews", "ComputeInPlace", "PlanArena")]


def stock_import(model: Model) -> tuple[tvm.IRModule, dict]:
    if not model.is_onnx:
        import tflite

        return relay.frontend.from_tflite(tflite.Model.GetRootAs(model.path.read_bytes()))
    import onnx

    # TVM's importer needs this module, which onnx has dropped.
    mapping: Any = types.ModuleType("onnx.mapping")
    known = onnx.helper.get_all_tensor_dtypes()
    mapping.TENSOR_TYPE_TO_NP_TYPE = {t: onnx.helper.tensor_dtype_to_np_dtype(t) for t in known}
    sys.modules["onnx.mapping"] = mapping
    return relay.frontend.from_onnx(onnx.load(model.path), model.shapes or None)


def compile_with(engine: str, model: Model, target: tvm.target.Target) -> Any:
    if engine == "stock":
        with stock.quiet_and_offline():
            mod, params = stock_import(model)
            with tvm.transform.PassContext(opt_level=3, config=stock.SAFE_CONFIG):
                return relay.build(mod, target, params=params)
    mod, params = tvm_ext.load(model.path, shapes=model.shapes or None)
    with tvm.transform.PassContext(3, disabled_pass=_SHARING if engine == "unshared" else []):
        return tvm_ext.build(mod, target, params=params, backends=["dnnl"] * (engine == "dnnl"))


def multiply_adds(node: Node) -> int:
    """Of the operator as the model states it; Winograd does fewer, and padded lanes more."""
    weights = node.inputs[1].tensor
    if "conv2d" in (node.op or ""):
        channels = node.tensor.shape[node.attrs["data_layout"].index("C")]
        return node.tensor.elements * weights.elements // channels
    return node.tensor.elements * math.prod(weights.shape[-2:]) // node.tensor.shape[-1]


def main(name: str, engine: str, folder: str, target: str | None = None) -> None:
    model, stem = MODELS[name], Path(folder, f"{name}.{engine}")
    start, cpu_start = time.perf_counter(), time.process_time()
    library = compile_with(engine, model, resolve_target(target))
    facts = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    library.export_library(f"{stem}.so")
    facts["export_seconds"] = time.perf_counter() - start - facts["seconds"]
    facts["size_ratio"] = Path(f"{stem}.so").stat().st_size / model.path.stat().st_size
    if engine == "tvm_ext":
        mod, _ = tvm_ext.load(model.path, shapes=model.shapes or None)
        products = ("nn.conv2d", "qnn.conv2d", "nn.dense", "qnn.dense", "nn.batch_matmul")
        facts["multiply_adds"] = sum(map(multiply_adds, Graph(mod["main"].body).calls(*products)))
        inputs = random_inputs(mod, as_indices=True)
        np.savez(Path(folder, f"{name}.inputs.npz"), **inputs)
    Path(f"{stem}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
