"""From an optimised module to a library: lower, plan, describe, and write an output format."""

from tvm_ext.codegen.graph_executor.factory import code_of
from tvm_ext.codegen.library import compile_library
from tvm_ext.codegen.stock_build import build_with_stock, reason_for_stock_build

__all__ = ["build_with_stock", "code_of", "compile_library", "reason_for_stock_build"]
