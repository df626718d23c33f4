"""Classify images with a standalone library. This needs NumPy, and no TVM.

tvm-ext compile model.onnx -o model.so --standalone
python examples/classify.py model.so first.npy second.npy
"""

import sys

import numpy as np

from tvm_ext.runtime import Session


def main(library: str, *paths: str) -> None:
    with Session(library) as session:
        [name] = session.inputs
        for path in paths:
            [scores] = session.run({name: np.load(path)}).values()
            print(f"{path}: class {scores.argmax()}, score {scores.max():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
