import pytest
import tvm
from tvm import relay
from tvm.relay import dataflow_pattern

from tests.simplify.support import STAYS, Examples, assert_same_bits, ops
from tests.support import calls, module
from tvm_ext import assert_equivalent
from tvm_ext.ir.graph import constant
from tvm_ext.simplify import EliminateNoOps
from tvm_ext.simplify.passes import NO_OPS

x = relay.var("x", shape=(2, 8, 4, 4))
y = relay.var("y", shape=(2, 8, 4, 4))
square = relay.var("square", shape=(4, 4))
pooled = relay.var("pooled", shape=(1, 8, 1, 1))
tiny = relay.var("tiny", shape=(1, 1, 2, 2))
odd = relay.var("odd", shape=(1, 6, 2, 2))
nn, repack, cut, transpose = relay.nn, relay.layout_transform, relay.strided_slice, relay.transpose
halves = relay.split(x, 2, 1)
thirds = relay.split(x, [1, 3], -3)
packed = repack(x, "NCHW", "NCHW4c")


def join(*fields, axis=1):
    return relay.concatenate(list(fields), axis)


def join_tuple(fields, axis):
    return relay.op._make.concatenate(fields.astuple(), axis)


def shuffle(data, groups):
    grouped = relay.reshape(data, (2, groups, -1, 4, 4))
    return relay.reshape(transpose(grouped, (0, 2, 1, 3, 4)), (2, 8, 4, 4))


EXAMPLES = Examples(
    EliminateNoOps(),
    {
        "split by count": (relay.split(x, 1, 1)[0], []),
        "split by no indices": (relay.split(x, [], 1)[0], []),
        "split at one index": (relay.split(x, [1], 1)[0], STAYS),
        "concatenate one": (join(x), []),
        "concatenate one twice": (join(x, x), STAYS),
        "rejoin": (join(*thirds), []),
        "rejoin the tuple": (join_tuple(halves, -3), []),
        "rejoin the tuple on another axis": (join_tuple(halves, 2), STAYS),
        "rejoin among others": (join(y, halves[1], *halves, halves[0]), ["split", "concatenate"]),
        "rejoin beside another": (join(*halves, y), ["concatenate"]),
        "rejoin swapped": (join(halves[1], halves[0]), STAYS),
        "rejoin some": (join(thirds[0], thirds[1]), STAYS),
        "rejoin on another axis": (join(*halves, axis=2), STAYS),
        "rejoin two tensors": (join(halves[0], relay.split(y, 2, 1)[1]), STAYS),
        "rejoin slices": (join(cut(x, [0, 0], [2, 3]), cut(x, [-5], [99], axes=[1])), []),
        "rejoin overlapping": (join(cut(x, [0, 0], [2, 4]), cut(x, [0, 3], [2, 7])), STAYS),
        "rejoin strided": (join(*(cut(x, [i], [8], [2], axes=[1]) for i in (0, 1))), STAYS),
        "unjoin": (relay.split(join(x, y), 2, 1)[1], []),
        "unjoin elsewhere": (relay.split(join(x, y), [7], 1)[1], STAYS),
        "unjoin on another axis": (relay.split(join(x, y), 2, 2)[1], STAYS),
        "reshape": (relay.reshape(x, (0, -1, 4, 4)), []),
        "flatten": (nn.batch_flatten(square), []),
        "squeeze": (relay.squeeze(x), []),
        "real reshape": (relay.reshape(x, (8, 2, 4, 4)), STAYS),
        "transpose": (transpose(x, (0, -3, 2, -1)), []),
        "transpose of a square": (transpose(square), STAYS),
        "repack": (repack(x, "NCHW", "NCHW"), []),
        "repack to the same shape": (repack(x, "NCHW", "NCWH"), STAYS),
        "cast": (relay.cast(x, "float32"), []),
        "cast there and back": (relay.cast(relay.cast(x, "int32"), "float32"), STAYS),
        "pad": (nn.pad(x, [(0, 0)] * 4, 5), []),
        "pad that shifts": (nn.pad(square, [(1, -1), (0, 0)]), STAYS),
        "slice": (cut(x, [0, -8], [99, 8]), []),
        "slice by size": (cut(x, [0, 0], [-1, 8], slice_mode="size"), []),
        "slice that reverses": (cut(square, [3], [-99], [-1]), STAYS),
        "slice that reverses one element": (cut(pooled, [0], [-99], [-1]), []),
        "take": (relay.take(square, constant([0, 1, 2, 3]), 1), []),
        "take out of order": (relay.take(square, constant([0, 2, 1, 3]), 1), STAYS),
        "tile": (relay.tile(x, (1, 1)), []),
        "tile that adds an axis": (relay.tile(square, (1, 1, 1)), STAYS),
        "broadcast": (relay.broadcast_to(square, (4, 4)), []),
        "broadcast that adds an axis": (relay.broadcast_to(square, (1, 4, 4)), STAYS),
        "max pool": (nn.max_pool2d(x, (1, 1)), []),
        "average pool": (nn.avg_pool2d(x, (1, 1)), []),
        "adaptive pool": (nn.adaptive_avg_pool2d(x, (4, 4)), []),
        "global pool": (nn.global_max_pool2d(pooled), []),
        "pool of the same size": (nn.max_pool2d(x, (3, 3), padding=(1, 1)), STAYS),
        "strided pool of the same size": (nn.max_pool2d(tiny, 1, 2, padding=1), STAYS),
        "strided pool that rounds up": (nn.max_pool2d(tiny, 1, 2, ceil_mode=True), STAYS),
        "reshapes": (
            nn.batch_flatten(relay.expand_dims(relay.reshape(x, (4, -1)), 1)),
            ["reshape"],
        ),
        "reshapes that cancel": (relay.squeeze(relay.expand_dims(x, 2)), []),
        "reshapes that copy extents": (
            relay.reshape(relay.reshape(x, (4, -1)), (0, 2, -1)),
            ["reshape"],
        ),
        "transposes": (transpose(transpose(x, (1, 2, 0, 3)), (3, 0, 2, 1)), ["transpose"]),
        "transposes that cancel": (transpose(transpose(x, (0, 2, 3, 1)), (0, 3, 1, 2)), []),
        "one transpose twice": (transpose(transpose(x, (0, 2, 3, 1)), (0, 2, 3, 1)), ["transpose"]),
        "repacks": (repack(packed, "NCHW4c", "NHWC2c"), ["layout_transform"]),
        "repacks that cancel": (repack(packed, "NCHW4c", "NCHW"), []),
        "repacks that end padded": (repack(packed, "NCHW4c", "NCHW3c"), ["layout_transform"]),
        "repacks that rename": (
            repack(repack(x, "NCHW", "NHWC"), "NCHW", "NCHW2c"),
            ["layout_transform"],
        ),
        "repacks that read a block anew": (repack(packed, "NCHW4h", "NCHW"), STAYS),
        "repacks that begin padded": (
            repack(repack(odd, "NCHW", "NCHW4c"), "NCHW4c", "NCHW"),
            STAYS,
        ),
        "transpose, repack": (
            repack(transpose(x, (0, 3, 1, 2)), "NCHW", "NCHW2c"),
            ["layout_transform"],
        ),
        "repack, transpose": (
            transpose(repack(packed, "NCHW4c", "NCHW2c"), (0, 2, 3, 1, 4)),
            ["layout_transform"],
        ),
        "repack, transpose of the block": (transpose(packed, (0, 1, 2, 4, 3)), STAYS),
        "repack undone by hand": (
            relay.reshape(transpose(packed, (0, 1, 4, 2, 3)), (2, 8, 4, 4)),
            [],
        ),
        "shuffles that cancel": (shuffle(shuffle(x, 2), 4), []),
        "one shuffle twice": (
            shuffle(shuffle(x, 2), 2),
            ["reshape", "transpose"] * 2 + ["reshape"],
        ),
        "unit axes": (transpose(pooled, (0, 2, 3, 1)), ["reshape"]),
        "unit axes in a repack": (repack(pooled, "NCHW", "NCHW4c"), ["reshape"]),
        "unit axes in a repack that pads": (repack(pooled, "NCHW", "NCHW16c"), STAYS),
        "unit axes and others": (transpose(odd, (2, 0, 1, 3)), STAYS),
    },
)


@pytest.mark.parametrize("name", EXAMPLES.names)
def test_identity_goes_and_near_miss_stays(name):
    EXAMPLES.check_structure(name)
    before, after = EXAMPLES.values(name)
    assert_same_bits(after, before)


def test_every_rule_works_in_tvms_own_rewriter():
    for rule_type in NO_OPS:
        rule, fired = rule_type(), False
        for name in EXAMPLES.names:
            before = EXAMPLES.before(name)["main"]
            if rule_type.__name__ == "TakeTupleField":
                before = module(relay.TupleGetItem(relay.Tuple([x, y]), 1))["main"]
            after = dataflow_pattern.rewrite(rule, before)
            if not tvm.ir.structural_equal(before, after):
                fired = True
                finished = EliminateNoOps()(tvm.IRModule.from_expr(after))
                assert ops(finished) == ops(EliminateNoOps()(module(before.body)))
                break
        assert fired, rule_type.__name__


@pytest.mark.parametrize("sections", [1, []])
def test_single_part_split_as_the_result_stays_a_tuple(sections):
    before = module(relay.split(relay.exp(x), sections, 1).astuple())

    after = EliminateNoOps()(before)

    assert ops(after) == ["exp"]
    assert after["main"].checked_type == before["main"].checked_type


def test_transforms_around_a_single_part_split_cancel():
    def conv(data, name):
        weight = relay.var(name, shape=(2, 2, 1, 1, 4, 4))
        return nn.conv2d(data, weight, data_layout="NCHW4c", kernel_layout="OIHW4i4o")

    def network(conv):
        plain = repack(conv(packed, "first"), "NCHW4c", "NCHW")
        part = relay.split(plain, 1, 1)[0]
        return module(conv(repack(part, "NCHW", "NCHW4c"), "second"))

    def packed_conv(data, name):
        weight = relay.var(name, shape=(2, 2, 1, 1, 4, 4))
        layouts = {"data_layout": "NCHW4c", "kernel_layout": "OIHW4i4o", "out_layout": "NCHW4c"}
        return nn.contrib_conv2d_nchwc(data, weight, channels=8, kernel_size=(1, 1), **layouts)

    assert ops(EliminateNoOps()(network(conv))) == ["layout_transform", "nn.conv2d", "nn.conv2d"]
    runnable = network(packed_conv)
    assert_equivalent(runnable, EliminateNoOps()(runnable), rtol=0, atol=0)


def test_dynamic_shapes_lose_only_what_is_idle_at_every_size():
    rows = relay.var("rows", shape=(relay.Any(), 4))
    idle = relay.cast(transpose(join(relay.split(rows, 1, 1)[0]), (0, 1)), "float32")
    before = module(relay.cast(cut(relay.tile(idle, (2, 1)), [0], [3]), "int32"))

    assert ops(EliminateNoOps()(before)) == ["tile", "strided_slice", "cast"]


def test_a_merged_operator_keeps_its_layer_name():
    span = relay.Span(relay.SourceName("layer"), 0, 0, 0, 0)
    outer = transpose(transpose(x, (1, 2, 0, 3)), (3, 0, 2, 1))

    after = EliminateNoOps()(module(relay.Call(outer.op, outer.args, outer.attrs, None, span)))

    assert [node.expr.span.source_name.name for node in calls(after)] == ["layer"]
