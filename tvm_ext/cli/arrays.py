"""Reading inputs from .npy and .npz files, and writing outputs to them."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tvm_ext.ir.graph import DYNAMIC, TensorType
from tvm_ext.ir.sizes import is_free
from tvm_ext.support.errors import Error, summarize
from tvm_ext.support.files import replacing


def read_inputs(files: Sequence[str], wanted: Mapping[str, TensorType]) -> dict[str, np.ndarray]:
    """The arrays in `[NAME=]FILE` arguments, checked against the inputs that they are for."""
    inputs: dict[str, np.ndarray] = {}
    for argument in files:
        name, path = _split(argument, wanted)
        for key, array in _named(read_array(path), name, path, wanted).items():
            if key not in wanted:
                raise Error(f'{path}: there is no input "{key}". The inputs are {listed(wanted)}.')
            if key in inputs:
                raise Error(f'{path}: input "{key}" is given twice. Give it once.')
            inputs[key] = _checked(array, key, wanted[key], path)
    return inputs


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # numpy.savez reserves some names
            for number, (name, array) in enumerate(outputs.items()):
                climbs = ".." in re.split(r"[/\\]", name)  # out of the folder it is unzipped in
                key = f"output_{number}" if climbs else name
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def fits(array: np.ndarray, wanted: TensorType) -> bool:
    """Whether the array has the extents that are fixed."""
    return array.ndim == len(wanted.shape) and all(
        extent == fixed or fixed == DYNAMIC or is_free(fixed)
        for extent, fixed in zip(array.shape, wanted.shape, strict=True)
    )


def listed(inputs: Mapping[str, TensorType]) -> str:
    return ", ".join(f'"{name}" {spelled(tensor)}' for name, tensor in inputs.items()) or "none"


def spelled(tensor: TensorType | np.ndarray) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _split(argument: str, wanted: Mapping[str, TensorType]) -> tuple[str | None, Path]:
    """Both names and paths may hold "="."""
    for name in sorted(wanted, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument[len(name) + 1 :]).expanduser()
    name, equals, path = argument.partition("=")
    return (name, Path(path)) if equals and not Path(argument).exists() else (None, Path(argument))


def read_array(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise Error(f"{path}: this is no .npy or .npz file. Write one with numpy.save.")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            if not all(isinstance(array, np.ndarray) for array in content.values()):
                raise ValueError("it holds other things than arrays")
            return dict(content)
    except OSError as error:
        raise Error(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{path}: NumPy cannot read it ({summarize(error)}). Save plain arrays again."
        ) from error


def _named(
    content: np.ndarray | dict[str, np.ndarray],
    name: str | None,
    path: Path,
    wanted: Mapping[str, TensorType],
) -> dict[str, np.ndarray]:
    if isinstance(content, dict):
        unnamed = list(content) == ["arr_0"] and "arr_0" not in wanted  # from savez(file, array)
        if name is None and not unnamed:
            return content
        if len(content) != 1:
            raise Error(f"{path} holds {len(content)} arrays. Give it without a name in front.")
        [content] = content.values()
    if name is None and len(wanted) != 1:
        raise Error(f"{path}: for which input? Write NAME={path}. The inputs are {listed(wanted)}.")
    return {next(iter(wanted)) if name is None else name: content}


def _checked(array: np.ndarray, name: str, wanted: TensorType, path: Path) -> np.ndarray:
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if not fits(array, wanted):
        remedy = "Save an array of that shape"
    elif str(array.dtype) != wanted.dtype:
        remedy = f'Convert it with astype("{wanted.dtype}")'
    else:
        return array
    raise Error(f'{path}: input "{name}" takes {spelled(wanted)}, not {spelled(array)}. {remedy}.')
