"""Our own back ends. Each is imported, and registered with TVM, when it is first named."""

from tvm_ext.backends.backend import Backend


def find(name: str) -> Backend | None:
    if name == "dnnl":
        from tvm_ext.backends.dnnl import Dnnl

        return Dnnl()
    return None
