"""Save the benchmark's ONNX models through ONNX Runtime's two optimisers."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime


def extended(source: Path, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def bert(source: Path, path: Path) -> None:
    """The optimiser for transformers, which Optimum and Olive call."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


RECIPES: dict[str, Callable[[Path, Path], None]] = {"extended": extended, "bert": bert}
