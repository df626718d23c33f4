"""The values that users give to make inputs constants."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from tvm_ext.frontend.errors import Refusal
from tvm_ext.ir.sizes import is_free

Fixed = Mapping[str, np.ndarray]
_TRUTHS = {"true": True, "false": False}


def parse_value(text: str) -> Any:
    """Read `16000`, `0.5`, `true`, `1,2,3` or `[1, 2, 3]`."""
    is_list = bool(re.fullmatch(r"\s*(\[.*\]|\(.*\))\s*", text))
    words = re.split(r"[\s,]+", (text.strip()[1:-1] if is_list else text).strip(" ,").lower())
    try:
        numbers = [
            _TRUTHS[w] if w in _TRUTHS else int(w) if re.fullmatch(r"[-+]?\d+", w) else float(w)
            for w in words
            if w or not is_list
        ]
    except ValueError:
        raise Refusal(
            f'"{text}" is no value. Give a number, true, false, a list such as 1,2,3, '
            "or a .npy file."
        ) from None
    return numbers if is_list or "," in text or len(numbers) > 1 else numbers[0]


def as_arrays(fix: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in fix.items():
        try:
            array = value.numpy() if isinstance(value, tvm.nd.NDArray) else np.array(value)
        except ValueError:  # a ragged list
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise Refusal(f'input "{name}" cannot be {value!r}. Give a number or an array.')
        arrays[name] = array
    return arrays


def require_inputs(fixed: Fixed, inputs: Collection[str]) -> None:
    if unknown := [name for name in fixed if name not in inputs]:
        names = ", ".join(f'"{name}"' for name in inputs) or "none"
        raise Refusal(f'the model has no input "{unknown[0]}" to fix. Its inputs are: {names}.')


def fitted(name: str, value: np.ndarray, shape: Sequence[int], dtype: str) -> np.ndarray:
    """One number fills the input, and a flat list is taken in row-major order."""
    if is_free(*shape):
        raise Refusal(f'input "{name}" has free dimensions. Fix it to an array, or give --shape.')
    if value.ndim and value.shape not in (tuple(shape), (np.prod(shape, dtype=int),)):
        raise Refusal(
            f'input "{name}" has the shape {list(shape)}, and its value {list(value.shape)}. '
            "Give one number, or as many as it holds."
        )
    cast = value.astype(dtype)
    is_kept = np.isinf(cast) == np.isinf(value) if "float" in dtype else cast == value
    if not is_kept.all():
        raise Refusal(
            f'input "{name}" is {dtype}, which cannot hold {value[~is_kept].flat[0]}. '
            "Give a value of that type."
        )
    return cast.reshape(shape) if value.ndim else np.full(shape, cast)
