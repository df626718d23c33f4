"""Convolutions in ONNX's axis order, with one to three spatial axes."""

from dataclasses import replace

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.tensor import Tensor, emit
from tvm_ext.frontend.windows import Window
from tvm_ext.support.errors import Error


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int, out_dtype: str = "") -> Tensor:
    if groups < 1 or weight.shape[1] * groups != x.shape[1] or weight.shape[0] % groups:
        raise Error(f"weights {weight.shape} in {groups} groups do not fit the input {x.shape}")
    if x.rank == 3:
        x, weight = arrays.unsqueeze(x, [2]), arrays.unsqueeze(weight, [2])
        return arrays.squeeze(convolve(x, weight, window.as_2d(), groups, out_dtype), [2])
    attrs = {**window.convolution_attrs, "groups": groups, "channels": weight.shape[0]}
    build = relay.nn.conv2d if x.rank == 4 else relay.nn.conv3d
    return emit(build, x, weight, **attrs, out_dtype=out_dtype)


def convolve_transposed(x: Tensor, weight: Tensor, window: Window, groups: int = 1) -> Tensor:
    """The window's pads are cut from the result; negative ones extend it."""
    if groups < 1 or weight.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise Error(f"weights {weight.shape} in {groups} groups do not fit the input {x.shape}")
    strides, reach = np.array(window.strides), np.array(window.reach)
    cuts = np.array([window.before, window.after])
    extra = np.maximum(-cuts[1], 0)
    padding = np.array([cuts[0], cuts[1] + extra])
    plain = x.rank == 4 and groups == 1 and max(window.dilations) == 1
    if plain and (extra < strides).all() and (padding >= 0).all() and (padding < reach).all():
        return emit(
            relay.nn.conv2d_transpose,
            x,
            weight,
            strides=window.strides,
            padding=padding.ravel().tolist(),
            channels=weight.shape[1],
            kernel_size=window.kernel,
            output_padding=extra.tolist(),
        )
    # TVM's own operator covers only that case; the rest is a convolution of a spread input.
    spread = emit(relay.nn.dilate, x, [1, 1, *window.strides]) if strides.max() > 1 else x
    spread = arrays.pad(spread, [(0, 0), (0, 0), *(reach - 1 - cuts).T.tolist()])
    weight = arrays.sliced(weight, dict.fromkeys(range(2, x.rank), slice(None, None, -1)))
    weight = weight.reshape(groups, -1, *weight.shape[1:]).moveaxis(1, 2)
    zeros, ones = [0] * len(reach), [1] * len(reach)
    window = replace(window, image=spread.shape[2:], strides=ones, before=zeros, after=zeros)
    return convolve(spread, weight.reshape(-1, *weight.shape[2:]), window, groups)


def with_bias(x: Tensor, bias: Tensor | None, axis: int = 1) -> Tensor:
    return x if bias is None else emit(relay.nn.bias_add, x, bias, axis)
