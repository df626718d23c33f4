"""Winograd's F(m x m, 3 x 3): (m + 2)^2 products for m^2 outputs, instead of 9 m^2.

A band of tiles is transformed onto the stack. For each panel of weights, one small matrix product
per point of the transformed tile follows, and then the transform back, with the epilogue.

Weights that are stored narrow stay so, and are transformed a row of points at a time. So are
float32 ones if they would otherwise take too long to arrive from memory. Integers are transformed
in int16 by whole numbers. That gives a multiple of the result, modulo 2^32, which is divided out
exactly.

Other windows, strides and few channels have a form along the height alone: see `rowwise.py`.
"""

from tvm_ext.kernels.loops.winograd.loops import Loops
from tvm_ext.kernels.loops.winograd.plan import Plan, applies, options, pack
from tvm_ext.kernels.loops.winograd.rowwise import Rowwise, form_of, heights_for

__all__ = ["Loops", "Plan", "Rowwise", "applies", "form_of", "heights_for", "options", "pack"]
