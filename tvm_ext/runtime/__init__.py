"""Running standalone libraries. This needs NumPy, and never imports TVM."""

from tvm_ext.runtime.session import Session

__all__ = ["Session"]
