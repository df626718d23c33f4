"""LiteRT's schema, walked: nothing that a file can say is dropped without a word."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import tvm
from ai_edge_litert import schema_py_generated as schema

import tvm_ext
from testbed.refused_table import NO_KERNEL, refused_by_tflite
from tests.frontend import test_tflite_control as control
from tests.frontend.tflite_files import Writer, spanning_inputs
from tests.frontend.tflite_models import MODELS
from tvm_ext.checking.peers import run_litert
from tvm_ext.frontend import from_tflite
from tvm_ext.frontend.from_tflite.options import RESTATED, names_in

REFUSED = refused_by_tflite()
# Fields beside the options that cannot change a result.
INERT = {
    "Model": {"description", "metadata", "metadataBuffer"}
    | {"externalBuffers", "externalBufferGroups"},  # a tensor that names one is refused
    "SubGraph": {"debugMetadataIndex"},
    "Operator": {"debugMetadataIndex", "customOptionsFormat", "mutatingVariableInputs"}
    | {"builtinOptionsType", "builtinOptions2", "builtinOptions2Type"},  # see the other tests
    "OperatorCode": set(),
    "Tensor": {"hasRank", "variantTensors", "externalBuffer"},
    "QuantizationParameters": {"min", "max", "details"},  # LiteRT reads the scale; see its type
    "SparsityParameters": set(),
    "DimensionMetadata": set(),
    "Buffer": set(),
    "SignatureDef": set(),
}


def sixteen_bits(m):
    x, fine = (m.input((1, 2, 2, 4), "int16", (2.0**-bits, 0)) for bits in (12, 15))
    result = "int16", (2**-12, 0)
    for name in ("Add", "Sub"):
        m.op(name.upper(), [x, fine], *result, name)
    weights = m.weights(3, 1, 1, 4, dtype="int8", grid=(0.01, 0))
    fields = {"strideH": 1, "strideW": 1, "quantizedBiasType": schema.TensorType.INT64}
    m.op("TRANSPOSE_CONV", [m.const([1, 2, 2, 3]), weights, x], *result, "TransposeConv", **fields)
    bias = m.weights(3, dtype="int64", grid=(0.01 * 2**-12, 0))
    m.op("CONV_2D", [x, weights, bias], *result, "Conv2D", **fields)


def hybrid_product(m):
    weights = m.weights(3, 3, dtype="int8", grid=(0.01, 0))
    m.op("BATCH_MATMUL", [m.input((3, 3)), weights], options="BatchMatMul")


WRITERS = [
    *MODELS,
    sixteen_bits,
    hybrid_product,
    control.branches,
    control.case,
    control.loop,
    control.variables,
]


def capitalized(name):
    return name[0].upper() + name[1:]


def test_litert_lacks_each_builtin_that_is_refused_for_no_other_reason():
    for name in (name for name, reason in REFUSED.items() if reason == NO_KERNEL):
        m = Writer()
        m.op(name, [m.input((2,)), m.input((2,))])
        inputs = dict.fromkeys("ab", np.ones(2, "float32"))
        with pytest.raises((RuntimeError, ValueError), match=r"find op for builtin|not.*supported"):
            run_litert(m.content(), inputs, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")


def test_each_field_beside_the_options_is_read():
    source = "".join(p.read_text() for p in Path(from_tflite.__file__).parent.glob("*.py"))
    for table, inert in INERT.items():
        for field in vars(getattr(schema, f"{table}T")()).keys() - inert:
            assert re.search(rf'[."]{capitalized(field)}(AsNumpy|Length)?[("]', source), field


@pytest.mark.parametrize("field", ["externalBuffer", "details"])
def test_tensors_that_we_cannot_read_are_refused(field, tmp_path):
    m = Writer()
    m.op("DEQUANTIZE", [m.weights(4, dtype="int8", grid=(1, 0))])
    tensor = m.graph.tensors[0]
    if field == "details":
        tensor.quantization.details = schema.BlockwiseQuantizationT()
        tensor.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    else:
        tensor.externalBuffer = 1
    with pytest.raises(tvm_ext.Error, match="not supported"):
        tvm_ext.load(m.save(tmp_path))


def alone(m, number):
    """A model of one operator, with those that it depends on."""
    part = copy.deepcopy(m)
    *before, op = part.graph.operators[: number + 1]
    kept, needed = [op], set(op.inputs)
    for earlier in reversed(before):
        if needed & set(earlier.outputs) or not earlier.outputs:
            kept.insert(0, earlier)
            needed |= set(earlier.inputs)
    part.graph.operators = kept
    part.graph.outputs = [i for i in op.outputs if i in m.graph.outputs]
    return part, op.builtinOptions or op.builtinOptions2


def changed(value):
    if isinstance(value, list):
        return [*value[:-1], value[-1] + 1]
    if value is None or isinstance(value, str):
        return "other"
    return not value if isinstance(value, bool) else value + 1


def loaded(m, folder):
    """Without the record of the file's own layers, which has every option."""
    try:
        main = tvm_ext.load(m.save(folder))[0]["main"]
    except tvm_ext.Error:
        return None
    return tvm.relay.Function(main.params, main.body)


def test_each_option_is_honoured_or_refused(tmp_path):
    """A changed option changes the module or is refused, unless LiteRT takes no notice either."""
    honoured, unnoticed = set(), set()
    for write in WRITERS:
        write(m := Writer())
        for number, op in enumerate(m.graph.operators):
            options = op.builtinOptions or op.builtinOptions2
            table = type(options).__name__
            fields = [f for f in vars(options) if (table, f) not in honoured] if options else []
            if not fields:
                continue
            part, options = alone(m, number)
            part.graph.outputs = part.graph.outputs or m.graph.inputs[:1]
            content, before = part.content(), loaded(part, tmp_path)
            for field in fields if before is not None else []:
                value = getattr(options, field)
                setattr(options, field, [1] if field == "quantSpec" else changed(value))
                if field == "quantizedBiasType":
                    options.quantizedBiasType = schema.TensorType.INT32
                after = loaded(part, tmp_path)
                if after is None or not tvm.ir.structural_equal(before, after):
                    honoured.add((table, field))
                else:
                    inputs = spanning_inputs(tvm.IRModule.from_expr(before), m.rng)
                    assert runs_alike(content, part.content(), inputs), (table, field)
                    unnoticed.add((table, field))
                setattr(options, field, value)

    refused = {name.replace("_", "").lower() for name in REFUSED} | {"random"}
    for union in (schema.BuiltinOptions, schema.BuiltinOptions2):
        for name in set(names_in(union).values()) - {"NONE"}:
            if name.removesuffix("Options").lower() not in refused:
                fields = {(f"{name}T", field) for field in vars(getattr(schema, f"{name}T")())}
                assert fields <= honoured | unnoticed, "no model has these"
    never = {capitalized(field) for _, field in unnoticed - honoured}
    between_operators = {"Container", "SharedName"}  # the test of variables shows these
    assert never <= RESTATED | between_operators | {"QuantizedBiasType"}, "no model shows these"


def runs_alike(first, second, inputs):
    """Also if LiteRT refuses one: it then has no values to differ from."""
    try:
        results = [
            run_litert(c, inputs, "BUILTIN_WITHOUT_DEFAULT_DELEGATES") for c in (first, second)
        ]
    except (RuntimeError, ValueError):
        return True
    return all(np.array_equal(a, b) for a, b in zip(*results, strict=True))
