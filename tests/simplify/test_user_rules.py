"""Users' rules: they mean what they mean in TVM's `rewrite`, and settle together with ours."""

import random

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as p

import tvm_ext
from tests.support import calls, module
from tvm_ext.checking.running import run_library
from tvm_ext.simplify import ApplyRules, Simplify
from tvm_ext.simplify.patterns import Pattern

UNARY, BINARY = ("exp", "tanh", "nn.relu"), ("add", "multiply", "divide", "subtract")


class Rule(p.DFPatternCallback):
    def __init__(self, pattern, replace, **options):
        super().__init__(**options)
        self.pattern, self.replace = pattern, replace

    def callback(self, pre, post, node_map):
        return self.replace(post, node_map)


def call(op, *arguments):
    return relay.Call(relay.op.get(op), arguments)


def random_graph(rng):
    values = [relay.var("x", shape=(2, 2)), relay.var("y", shape=(1, 2)), relay.const(2.0)]
    for _ in range(14):
        a, b = (values[-min(len(values), rng.choice([1, 1, 2, 3, 9]))] for _ in range(2))
        wide = relay.add(a, values[0])
        choices = [
            *(call(op, a) for op in UNARY),
            *(call(op, *rng.sample([a, b], 2)) for op in (*BINARY, "multiply", "divide")),
            relay.clip(a, 0, rng.choice([1, 6])),
            relay.split(relay.concatenate([wide, relay.exp(wide)], 0), 2)[rng.randrange(2)],
        ]
        values.append(rng.choice(choices))
    return module(relay.Tuple([values[-1], rng.choice(values[3:])]))


def random_pattern(rng, leaves, depth):
    def part():
        return (
            random_pattern(rng, leaves, depth - 1)
            if depth and rng.random() < 0.5
            else rng.choice(leaves)
        )

    a, b, c = leaves[:3]
    return rng.choice(
        [
            lambda: p.is_op(rng.choice(UNARY))(part()),
            lambda: p.is_op(rng.choice(BINARY))(part(), part()),
            lambda: p.is_op(rng.choice(["add", "multiply"]))(part(), part()),
            lambda: p.is_op("divide")(p.is_op("multiply")(a, b), c),
            lambda: p.is_op("multiply")(*rng.sample([a, p.is_op("divide")(b, c)], 2)),
            lambda: (p.is_op("add") | p.is_op("subtract"))(part(), part()),
            lambda: p.is_op("add")(part()),  # the wrong arity
            lambda: p.is_op(rng.choice(["add", "subtract"]))(None),
            lambda: p.wildcard().has_attr({"TOpPattern": 0})(part()),
            lambda: p.is_op("clip")(part()).has_attr({"a_max": 6.0}),
            lambda: p.is_op("exp")(part()).optional(p.is_op("tanh")),
            lambda: p.is_tuple_get_item(p.is_op("split")(None), rng.choice([None, 0, 1])),
            lambda: p.is_op("concatenate")(
                p.is_tuple(rng.choice([None, [a, p.is_op("exp")(a)], [a]]))
            ),
        ]
    )()


def random_leaves():
    typed = [p.has_dtype("float32"), p.has_shape((2, 2)), p.has_type(relay.TensorType((1, 2)))]
    fixed = [p.is_constant(), p.is_var("x"), p.is_expr(relay.const(2.0))]
    return [p.wildcard() for _ in range(9)] + typed + fixed


@pytest.mark.parametrize("seed", range(4))
def test_a_pattern_rewrites_what_tvms_rewrite_does(seed):
    rng, matched = random.Random(seed), 0
    for _ in range(6):
        mod = random_graph(rng)
        for _ in range(12):
            leaves = random_leaves()
            pattern = random_pattern(rng, leaves, 2)

            def marked(post, node_map, leaves=leaves):
                """The result shows where the pattern matched, and what each leaf bound."""
                for leaf in filter(node_map.__contains__, leaves):
                    post = post + relay.sum(node_map[leaf][0]) * relay.const(
                        float(leaves.index(leaf))
                    )
                return relay.sin(post)

            rule = Rule(pattern, marked, require_type=True, rewrite_once=True)
            expected = p.rewrite(rule, mod["main"])

            after = ApplyRules([rule])(mod)

            tvm.ir.assert_structural_equal(after["main"].body, expected.body, map_free_vars=True)
            assert Pattern.of(pattern).roots()  # so our own matcher did it
            matched += bool(calls(after, "sin"))
    assert matched >= 15


def silu_to_cos():
    x = p.wildcard().has_dtype("float32")
    return Rule(
        x * p.is_op("sigmoid")(x), lambda _, found: relay.cos(found[x][0]), require_type=True
    )


class TanhToSin(relay.ExprMutator):
    def visit_call(self, call):
        call = super().visit_call(call)
        return relay.sin(call.args[0]) if call.op == relay.op.get("tanh") else call


def ops(mod):
    return [node.op for node in calls(mod)]


def test_theirs_and_ours_unlock_each_other():
    x = relay.var("x", shape=(4,))
    drop_abs = Rule(p.is_op("abs")(p.wildcard()), lambda post, _: post.args[0])
    hidden = relay.reshape(relay.abs(relay.reshape(x, (2, 2))), (4,))

    after = Simplify(rules=[silu_to_cos(), drop_abs])(module(hidden * relay.sigmoid(x)))

    assert ops(after) == ["cos"]


@pytest.mark.parametrize("level", [0, 3])
def test_build_applies_rules_at_every_level(level):
    x, value = relay.var("x", shape=(8,)), np.linspace(-1, 1, 8, dtype="float32")
    mod = module(relay.sigmoid(x) * x + relay.tanh(x))

    with tvm.transform.PassContext(opt_level=level):
        library = tvm_ext.build(mod, rules=[silu_to_cos(), TanhToSin()])

    (result,) = run_library(library, {"x": value})
    np.testing.assert_allclose(result, np.cos(value) + np.sin(value), atol=1e-6)
    assert ops(mod) == ["sigmoid", "multiply", "tanh", "add"]


def test_rules_see_what_our_passes_would_remove_and_once_is_once():
    x = relay.var("x", shape=(8,))
    dropout = p.is_tuple_get_item(p.is_op("nn.dropout")(p.wildcard()), 0)
    rules = [
        Rule(dropout, lambda post, _: relay.erf(post.tuple_value.args[0])),
        Rule(p.is_op("erf")(p.wildcard()), lambda post, _: relay.exp(post), rewrite_once=True),
    ]

    assert ops(tvm_ext.optimize(module(relay.nn.dropout(x)), rules=rules)) == ["erf", "exp"]


def test_dominators_and_branches_go_to_tvms_matcher():
    x = relay.var("x", shape=(4,))
    first = relay.exp(x)
    diamond = relay.tanh(first) + relay.abs(relay.negative(first))
    elementwise = p.wildcard().has_attr({"TOpPattern": 0})(p.wildcard())
    pattern = p.dominates(p.is_op("exp")(p.wildcard()), elementwise, p.wildcard() + p.wildcard())
    branching = relay.If(relay.var("c", shape=(), dtype="bool"), x * relay.sigmoid(x), x)

    assert ops(
        ApplyRules([Rule(pattern, lambda *_: relay.zeros((4,), "float32"))])(module(diamond))
    ) == ["zeros"]
    assert ops(ApplyRules([silu_to_cos()])(module(branching))) == ["cos"]


def test_a_long_chain_needs_no_recursion():
    y = relay.var("x", shape=(4,))
    for _ in range(3500):
        y = relay.tanh(y)

    assert set(ops(ApplyRules([TanhToSin()])(module(y)))) == {"sin"}


class Grows(Rule):
    pass


@pytest.mark.parametrize(
    "replace",
    [
        lambda post, _: relay.abs(post),
        lambda post, _: relay.exp(post.args[0]) + relay.exp(relay.abs(post.args[0])),
        lambda post, _: (
            relay.exp(relay.reshape(post.args[0], (4,)))
            if isinstance(post.args[0], relay.Var)
            else post
        ),
    ],
    ids=["adds", "doubles", "is undone by ours"],
)
def test_a_rule_that_never_settles_is_named(replace, monkeypatch):
    monkeypatch.setattr("tvm_ext.simplify.user_rules._SMALL_GRAPH_NODES", 10)
    rules = [silu_to_cos(), Grows(p.is_op("exp")(p.wildcard()), replace)]

    with pytest.raises(tvm_ext.Error, match=r"^the rule Grows never settles"):
        Simplify(rules=rules)(module(relay.exp(relay.var("x", shape=(4,)))))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (TanhToSin, "Give instances"),
        (Rule(None, None), "Rule has no pattern"),
        (Rule(p.is_op("exp")(None), lambda *_: None), "Rule failed: its callback returned None"),
        (Rule(p.is_op("exp")(None), lambda *_: 1 / 0), "Rule failed: division by zero"),
        (Rule(p.is_op("exp")(None), lambda *_: relay.const(1)), "Rule failed"),
    ],
)
def test_a_bad_rule_gets_an_error(rule, message):
    with pytest.raises(tvm_ext.Error, match=message):
        Simplify(rules=[rule])(module(relay.exp(relay.var("x", shape=(4,)))))
