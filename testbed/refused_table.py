"""Prints docs/refused.md: python -m testbed.refused_table"""

import textwrap
from collections.abc import Mapping

import onnx
from ai_edge_litert import schema_py_generated as tflite_schema

from tvm_ext.frontend.from_onnx import operators
from tvm_ext.frontend.from_onnx.node import AUDITED_OPSET
from tvm_ext.frontend.from_tflite.converters import KNOWN
from tvm_ext.frontend.from_tflite.options import names_in

_REASONS = {
    "it works on strings or maps": """RegexFullMatch StringConcat StringNormalizer StringSplit
        CastMap CategoryMapper DictVectorizer ZipMap
        HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE SKIP_GRAM""",
    "its result's shape depends on the data": "ImageDecoder Unique UNIQUE",
    "it draws random numbers, and a library would repeat them at each run": """Bernoulli Multinomial
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM STABLEHLO_RNG_BIT_GENERATOR""",
    "it differentiates the graph": "Gradient",
}
_REASON_OF = {op: reason for reason, ops in _REASONS.items() for op in ops.split()}
NO_KERNEL = "LiteRT has no kernel for it either"
_ONNX_MODES = {
    "`AveragePool`": "a dilated partial window with `ceil_mode` and `count_include_pad`",
    "`BatchNormalization` before set 14": "the statistics that training saves",
    "`ConvTranspose`": "more than three spatial axes",
    "`DequantizePacked`": "blocks of other than 32 values, unless they are constant",
    "`Dropout`": "training mode",
    "`Gemm`": "fractional factors on integers",
    "`GridSample`": "integers",
    "`Resize`": "cubic or antialiased interpolation of integers, but for antialiased uint8",
    "`Scan` in set 8": "`sequence_lens`",
    "`SVMClassifier`": "probabilities; no support vectors",
    "`TreeEnsemble`": "a `post_transform`",
    "`TreeEnsembleClassifier`": "two classes with a score or a base value for each",
    "ONNX Runtime's attention": "packed batches, quantized or sliding caches, beam search's inputs",
}
_TFLITE_MODES = {
    "any operator": "blockwise quantization; an option or a field of a newer schema",
    "`BIDIRECTIONAL_SEQUENCE_RNN`": "hybrid and time-major, where LiteRT repeats the sequence",
    "`FULLY_CONNECTED`": "shuffled weights",
    "`IF`, `STABLEHLO_CASE`": "branches that the data choose, if they differ in shape or assign",
    "`LSH_PROJECTION`": "rows other than one to seven 32-bit values",
    "`LSTM`": "int8 with 8-bit gates",
    "`SEGMENT_SUM`": "segments that are not constant",
    "`WHILE`": "a number of steps that the data set",
}


def refused_by_onnx() -> dict[str, str]:
    """Asks the importer about each operator of the standard. One without a reason is an error."""
    refused = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        found = operators.find(schema.domain, schema.name, {schema.domain: schema.since_version})
        is_defined_only = not isinstance(found, str) and found.converter is None
        is_refused = isinstance(found, str) or (is_defined_only and schema.name in _REASON_OF)
        if is_refused and schema.since_version <= AUDITED_OPSET:
            refused[".".join(filter(None, (schema.domain, schema.name)))] = _REASON_OF[schema.name]
    return refused


def refused_by_tflite() -> dict[str, str]:
    builtins = set(names_in(tflite_schema.BuiltinOperator).values())
    refused = builtins - KNOWN - {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    return {name: _REASON_OF.get(name, NO_KERNEL) for name in refused}


def _forms(modes: Mapping[str, str]) -> str:
    rows = [f"| {op} | {mode} |" for op, mode in modes.items()]
    return "\n".join(["| Operator | Refused form |", "|---|---|", *rows])


def _table(refused: Mapping[str, str]) -> str:
    rows: dict[str, list[str]] = {}
    for name, reason in sorted(refused.items()):
        rows.setdefault(reason, []).append(f"`{name}`")
    lines = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(rows.items())]
    return "\n".join(["| Reason | Operators |", "|---|---|", *lines])


def _onnx() -> str:
    others = (
        "Of `com.microsoft`, only [the listed operators](onnx.md#optimised-files) are read. That "
        "leaves out those for GPUs alone, and those that generate text, such as `BeamSearch`."
    )
    return "\n\n".join([_table(refused_by_onnx()), textwrap.fill(others, 100), _forms(_ONNX_MODES)])


def _tflite() -> str:
    return "\n\n".join([_table(refused_by_tflite()), _forms(_TFLITE_MODES)])


FORMATS = {"ONNX": _onnx, "TFLite": _tflite}


def page() -> str:
    head = "# Refused operators\n\n`python -m testbed.refused_table` prints this page."
    return "\n\n".join([head, *(f"## {name}\n\n{body()}" for name, body in FORMATS.items())])


if __name__ == "__main__":
    print(page())
