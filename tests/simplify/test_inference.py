import numpy as np
import pytest
import tvm
from tvm import relay

from tests.simplify.support import ops
from tests.support import module
from tvm_ext import assert_equivalent
from tvm_ext.ir.graph import Kind, Node, constant
from tvm_ext.ir.static import obstacle_to_graph_executor
from tvm_ext.simplify import PrepareInference, Simplify

nn = relay.nn
x = relay.var("x", shape=(1, 4, 4, 4))
VECTOR = "Tensor[(4), float32]"


def parse(text):
    return relay.fromtext('#[version = "0.0.5"]\n' + text.replace("VECTOR", VECTOR))


def computed(value, dtype="int64"):
    """Known at compile time, but no constant, so that Relay picks the dyn.* operator."""
    return relay.copy(constant(value, dtype))


@pytest.mark.parametrize("attrs", [{}, {"axis": -1, "scale": False}, {"center": False}])
def test_batch_norm_becomes_multiply_and_add(attrs):
    statistics = [constant(row) for row in np.random.default_rng(0).random((4, 4), "float32")]
    before = module(nn.dropout(nn.batch_norm(x, *statistics, epsilon=0.01, **attrs)[0]))

    after = PrepareInference()(before)

    assert ops(after) == ["multiply", "add"]
    assert_equivalent(before, after, rtol=1e-6, atol=1e-6)


def test_operators_that_later_stages_match_stay():
    vector, scale, zero = constant(np.ones(4, "float32")), relay.const(0.1), relay.const(0)
    body = nn.softmax(nn.layer_norm(nn.prelu(x, vector), vector, vector))
    before = module(relay.qnn.dequantize(relay.qnn.quantize(body, scale, zero), scale, zero))

    assert ops(Simplify()(PrepareInference()(before))) == ops(before)


def dynamic_and_static(known):
    one, at = relay.const(1.0), constant([1, 3], "int32")
    volume = relay.expand_dims(x, 0)
    return [
        relay.reshape(x, known([0, -1, 2])),
        relay.broadcast_to(x, known([2, 4, 4, 4])),
        relay.expand_dims(x, known(2), 2),
        relay.squeeze(x, known([0])),
        relay.tile(x, known([2, 1, 1, 3])),
        relay.full(relay.sum(x), known([2, 3]), "float32"),
        relay.zeros(known([64, 64]), "int8"),
        relay.ones(known([64, 64]), "int8"),
        relay.topk(x, known(2), 1, "values", True),
        relay.one_hot(relay.argmax(x, 1), one, relay.const(-1.0), known(4), 1, "float32"),
        relay.sparse_to_dense(at, known([5]), relay.sum(x), one),
        relay.strided_slice(x, known([0, 3]), known([1, 0]), known([1, -2])),
        nn.pad(x, known([[0, 0], [0, 0], [1, 2], [3, 4]]), 5.0),
        nn.upsampling(x, known(2, "float32"), known(3, "float32"), method="bilinear"),
        nn.upsampling3d(volume, *(known(scale, "float32") for scale in (2, 3, 4))),
        relay.image.resize2d(x, known([3, 5]), None, "NHWC", "cubic", cubic_alpha=-0.75),
    ]


def test_dynamic_operators_on_constants_become_static():
    before = module(relay.Tuple(dynamic_and_static(computed)))
    assert sum(op.startswith("dyn.") for op in ops(before)) == 16

    after = PrepareInference()(before)

    expected = module(relay.Tuple(dynamic_and_static(lambda value, _=None: value)))
    assert ops(after) == ops(expected)
    assert after["main"].checked_type == expected["main"].checked_type
    for ours, theirs in zip(after["main"].body.fields, expected["main"].body.fields, strict=True):
        assert Node(ours, Kind.CALL, ()).attrs == Node(theirs, Kind.CALL, ()).attrs


def test_shapes_become_static_one_after_the_other():
    body = x
    for _ in range(3):
        body = relay.reshape(relay.exp(body), relay.reverse(relay.shape_of(body), 0))
    count = relay.cast(relay.take(relay.shape_of(body), relay.const(0)), "float32")
    before = module(relay.squeeze(body, [3]) + relay.arange(count))

    after = PrepareInference()(before)

    assert obstacle_to_graph_executor(after) is None
    assert_equivalent(before, after)


def test_a_shape_that_is_an_input_stays_dynamic():
    before = module(relay.reshape(x, relay.var("shape", shape=(2,), dtype="int64")))

    assert ops(PrepareInference()(before)) == ["dyn.reshape"]


def test_functions_closures_and_lets_become_one_graph():
    before = parse("""
        def @square(%a: VECTOR) { let %b = %a * %a; %b }
        def @twice(%f: fn(VECTOR) -> VECTOR, %a: VECTOR) { %f(%f(%a)) }
        def @main(%x: VECTOR) {
          let %y = @twice(@square, %x);
          let %shift = fn(%a: VECTOR) { %a + %y };
          let %pair = (@twice(%shift, %x), %y);
          fn(%a: VECTOR) { %a - %pair.1 }(%pair.0)
        }""")

    after = PrepareInference()(before)

    assert [name.name_hint for name in after.get_global_vars()] == ["main"]
    assert obstacle_to_graph_executor(after) is None
    assert ops(after) == ["multiply", "multiply", "add", "add", "subtract"]
    assert_equivalent(before, after)


def test_recursion_survives():
    before = parse("""
        def @step(%a: VECTOR) { tanh(%a) }
        def @repeat(%n: int32, %a: VECTOR) -> VECTOR {
          if (%n == 0) { %a } else { @repeat(%n - 1, @step(%a)) }
        }
        def @main(%x: VECTOR) {
          let %two = 2f;
          let %loop = fn(%n: int32, %a: VECTOR) -> VECTOR {
            if (%n == 0) { %a } else { %loop(%n - 1, %a * %two) }
          };
          %loop(2, @repeat(3, %x))
        }""")

    after = Simplify()(PrepareInference()(before))

    assert sorted(name.name_hint for name in after.get_global_vars()) == ["main", "repeat"]
    assert_equivalent(before, after)


def test_references_keep_their_order():
    before = parse("""
        def @main(%x: VECTOR) {
          let %cell = ref(%x);
          let %old = ref_read(%cell);
          let %done = ref_write(%cell, exp(%x));
          %old - ref_read(%cell)
        }""")

    after = Simplify()(PrepareInference()(before))

    tvm.ir.assert_structural_equal(after, relay.transform.InferType()(before))


def test_claimed_functions_are_not_entered():
    inner = relay.var("inner", shape=(1, 4, 4, 4))
    region = relay.Function([inner], relay.reshape(inner, (0, 4, 4, 4))).with_attr("Composite", "a")
    before = module(relay.Call(region, [x]))

    tvm.ir.assert_structural_equal(Simplify()(PrepareInference()(before)), before)


def test_algebraic_data_types_survive():
    before = parse("""
        type Maybe { Nothing, Just(VECTOR) }
        def @or_else(%m: Maybe[], %a: VECTOR) -> VECTOR {
          match (%m) { Just(%v) => %v * 1f, Nothing => %a }
        }
        def @main(%x: VECTOR) { @or_else(Just(exp(%x)), %x) - @or_else(Nothing, %x) }""")

    after = Simplify()(PrepareInference()(before))

    assert "multiply" not in ops(after)
    assert_equivalent(before, after)
