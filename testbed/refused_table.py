"""Prints docs/refused.md: python -m testbed.refused_table"""

import textwrap
from collections.abc import Mapping

import onnx

from tvm_ext.frontend.from_onnx import operators
from tvm_ext.frontend.from_onnx.node import AUDITED_OPSET

_ONNX_REASONS = {
    "it works on strings or maps": """RegexFullMatch StringConcat StringNormalizer StringSplit
        CastMap CategoryMapper DictVectorizer ZipMap""",
    "its result's shape depends on the data": "ImageDecoder Unique",
    "it draws random numbers, and a library would repeat them at each run": """Bernoulli Multinomial
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike""",
    "it differentiates the graph": "Gradient",
    "classical machine learning that is not implemented": """FeatureVectorizer LabelEncoder
        LinearClassifier LinearRegressor OneHotEncoder SVMClassifier SVMRegressor
        TreeEnsembleClassifier TreeEnsembleRegressor""",
}
_ONNX_MODES = {
    "`BatchNormalization` before set 14": "the statistics that training saves",
    "`ConvTranspose`": "more than three spatial axes",
    "`DequantizePacked`": "blocks of other than 32 values, unless they are constant",
    "`Dropout`": "training mode",
    "`Gemm`": "fractional factors on integers",
    "`GridSample`": "integers",
    "`Resize`": "cubic or antialiased interpolation of integers, but for antialiased uint8",
    "`Scan` in set 8": "`sequence_lens`",
    "`TreeEnsemble`": "a `post_transform`",
    "ONNX Runtime's attention": "packed batches, quantized or sliding caches, beam search's inputs",
}


def refused_by_onnx() -> dict[str, str]:
    """Asks the importer about each operator of the standard. One without a reason is an error."""
    reasons = {op: reason for reason, ops in _ONNX_REASONS.items() for op in ops.split()}
    refused = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        found = operators.find(schema.domain, schema.name, {schema.domain: schema.since_version})
        is_defined_only = not isinstance(found, str) and found.converter is None
        is_refused = isinstance(found, str) or (is_defined_only and schema.name in reasons)
        if is_refused and schema.since_version <= AUDITED_OPSET:
            refused[".".join(filter(None, (schema.domain, schema.name)))] = reasons[schema.name]
    return refused


def _table(refused: Mapping[str, str]) -> str:
    rows: dict[str, list[str]] = {}
    for name, reason in sorted(refused.items()):
        rows.setdefault(reason, []).append(f"`{name}`")
    lines = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(rows.items())]
    return "\n".join(["| Reason | Operators |", "|---|---|", *lines])


def _onnx() -> str:
    modes = [f"| {op} | {mode} |" for op, mode in _ONNX_MODES.items()]
    others = (
        "Of `com.microsoft`, only [the listed operators](onnx.md#optimised-files) are read. That "
        "leaves out those for GPUs alone, and those that generate text, such as `BeamSearch`."
    )
    table = "\n".join(["| Operator | Refused form |", "|---|---|", *modes])
    return "\n\n".join([_table(refused_by_onnx()), textwrap.fill(others, 100), table])


FORMATS = {"ONNX": _onnx}


def page() -> str:
    head = "# Refused operators\n\n`python -m testbed.refused_table` prints this page."
    return "\n\n".join([head, *(f"## {name}\n\n{body()}" for name, body in FORMATS.items())])


if __name__ == "__main__":
    print(page())
