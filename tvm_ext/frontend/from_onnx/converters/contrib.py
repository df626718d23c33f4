"""The activations of ONNX Runtime's own domain."""

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return arrays.gelu(x + bias if bias else x, approximate=node.op == "FastGelu")


@converts("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return x * elementwise("sigmoid", x * node.get("alpha", 1.702))
