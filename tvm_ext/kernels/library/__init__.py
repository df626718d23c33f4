"""The kernels, a file each: its matcher, schedules, cost, tuning workload and loops."""

from tvm_ext.kernels.library import attention, convolution, elementwise, matmul, shuffle, sliding

# A node goes to the first that takes it.
MATCHERS = (
    attention.AttentionMatcher,
    sliding.SlidingMatcher,
    matmul.MatmulMatcher,
    convolution.ConvolutionMatcher,
    shuffle.ShuffleMatcher,
    elementwise.ElementwiseMatcher,
)
