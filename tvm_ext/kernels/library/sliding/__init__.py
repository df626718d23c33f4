"""Depthwise convolution and pooling, fused with the convolutions before and after them.

A task is one output row. The convolution before writes its rows into a ring on the stack just
before they are needed, and the pointwise one after reads each row while it is in cache, so the
wide tensors between them never exist.
"""

from tvm_ext.kernels.library.sliding.kernel import Sliding
from tvm_ext.kernels.library.sliding.matcher import SlidingMatcher

__all__ = ["Sliding", "SlidingMatcher"]
