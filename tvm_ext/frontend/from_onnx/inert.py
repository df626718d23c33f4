"""Attributes that cannot change what a sound model computes, and which no converter reads.

A key is an attribute of any operator, or `Operator.attribute`.
"""

_RESTATES = "restates the shape of an operand"
_FLOAT8 = "concerns 8-bit floats, which are refused"

INERT = {
    "broadcast": "only permits the broadcasting that later versions always do",
    "consumed_inputs": "a hint for reusing memory",
    "hidden_size": _RESTATES,
    "nodes_hitrates": "a hint for speed",
    "nodes_hitrates_as_tensor": "a hint for speed",
    "output_sequence": "only permits leaving out an output",
    "round_mode": _FLOAT8,
    "saturate": _FLOAT8,
    "stash_type": "asks for float32 statistics, which narrower floats get anyway",
    "Dropout.seed": "concerns training mode, which is refused",
    "EmbedLayerNormalization.mask_index_type": "serves shape inference only",
    **{
        f"GroupQueryAttention.{name}_norm_epsilon": "concerns inputs that are refused"
        for name in ("q", "k", "qk")
    },
    "LabelEncoder.default_string": "concerns strings, which are refused",
    "LinearClassifier.multi_class": "says how the model was trained",
    "LinearRegressor.targets": _RESTATES,
    "OneHotEncoder.zeros": "only asks for a failure on an unknown category",
    "LinearAttention.chunk_size": "a hint for speed",
    "Optional.type": "the type of an absent value",
    "SequenceEmpty.dtype": "the type of absent values",
    "TopK.sorted": "only permits another order",
    **{
        f"{op}.kernel_shape": _RESTATES
        for op in ("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "FusedConv", "QLinearConv")
    },
}


def is_inert(op: str, attribute: str) -> bool:
    return attribute in INERT or f"{op}.{attribute}" in INERT
