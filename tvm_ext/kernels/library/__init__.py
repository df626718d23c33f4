"""The kernels, a file each: its matcher, schedules, cost, tuning workload and loops."""

from tvm_ext.kernels.library import (
    attention,
    blocked,
    convolution,
    elementwise,
    free_product,
    join,
    lookup,
    matmul,
    resize,
    shuffle,
    sliding,
    thin,
    top,
)

# A node goes to the first that takes it.
MATCHERS = (
    attention.AttentionMatcher,
    sliding.SlidingMatcher,
    blocked.BlockedMatcher,
    free_product.FreeProductMatcher,
    matmul.MatmulMatcher,
    convolution.ConvolutionMatcher,
    thin.ThinMatcher,
    resize.ResizeMatcher,
    shuffle.ShuffleMatcher,
    join.JoinMatcher,
    lookup.LookupMatcher,
    top.TopMatcher,
    elementwise.ElementwiseMatcher,
)
