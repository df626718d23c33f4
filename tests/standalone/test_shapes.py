"""Several listed shapes in one library, and outputs that a session keeps as state."""

import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import Maker
from tests.standalone.support import IMAGE, image, named, network
from tests.support import module
from tvm_ext.checking.comparison import assert_close
from tvm_ext.runtime import Session


def test_listed_shapes_share_their_weights(built, tmp_path):
    listed = tvm_ext.build_standalone([network(6), network(24)], tmp_path / "m.so")
    session = Session(listed.library)
    small = Session(tvm_ext.build_standalone(network(6), tmp_path / "small.so").library)

    assert listed.weight_bytes <= 1.1 * built.weight_bytes
    assert session.inputs[IMAGE] == ("float32", (1, 3, None, None), (1, 3, 24, 24))
    assert '"image:0" [1, 3, 6, 6]' in listed.header.read_text()
    for side, alone in [(24, Session(built.library)), (6, small)] * 2:
        expected, actual = (list(s.run({IMAGE: image(side)}).values()) for s in (alone, session))
        assert_close(expected, actual, rtol=1e-4, atol=1e-5)
    with pytest.raises(tvm_ext.Error, match=r"none of the shapes.*\[1, 3, 6, 6\]"):
        session.run({IMAGE: image(12)})
    with pytest.raises(tvm_ext.Error, match=r"up to 24, up to 24\], not \[1, 3, 25, 25\]"):
        session.run({IMAGE: image(25)})


def test_weights_are_shared_where_one_shape_fuses_their_layer(tmp_path):
    def block(side):
        make = Maker()
        x = relay.nn.relu(make.conv(make.conv(make.input(1, 3, side, side), 3, 384), 384, 384))
        return module(make.conv(x, 384, 384, 5, groups=384, padding=2))

    built = tvm_ext.build_standalone([block(10), block(23)], tmp_path / "m.so", "llvm -mcpu=znver5")

    assert built.weight_bytes < 1.2 * 4 * 384 * 384


def test_modules_that_are_not_one_model_are_refused(tmp_path):
    x, y = relay.var("x", shape=(2,)), relay.var("y", shape=(2,))
    for other, words in [
        (y, "the same inputs"),
        (relay.Tuple([x, x]), "number of outputs"),
        (relay.var("x", shape=(2, 1)), "rank 1 and float32 of rank 2"),
    ]:
        with pytest.raises(tvm_ext.Error, match=words):
            tvm_ext.build_standalone([module(x), module(other)], tmp_path / "m.so")


@pytest.fixture(scope="module")
def fibonacci(tmp_path_factory):
    def step(length):
        a, b = (relay.var(name, shape=(length,), dtype="int32") for name in "ab")
        results = relay.Tuple([a + b, b, relay.cast(a, "int8")])
        return named(module(results), "sum", "same", "seen")

    path = tmp_path_factory.mktemp("state") / "m.so"
    return tvm_ext.build_standalone([step(2), step(3)], path).library


def test_states_feed_the_next_run(fibonacci):
    session = Session(fibonacci, state={"sum": "b", "same": "a"})
    with pytest.raises(tvm_ext.Error, match='"a" is a state without a value'):
        session.run({"b": [1, 2]})

    assert list(session.run({"a": [0, 0], "b": [1, 2]})) == ["seen"]
    assert [session.run({})["seen"].tolist() for _ in range(4)] == [[1, 2], [1, 2], [2, 4], [3, 6]]
    with pytest.raises(tvm_ext.Error, match="none of the shapes"):
        session.run({"a": [1, 1, 1]})
    assert session.run({}, with_state=True)["sum"].tolist() == [13, 26], "a refusal changes nothing"
    session.run({"a": [7, 7, 7], "b": [1, 2, 3]})
    assert session.run({"a": [0, 0, 1]}, with_state=True)["sum"].tolist() == [8, 9, 11]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"sum": "c"}, '"c", which is no input'),
        ({"seen": "a"}, r'"seen" is int8\[up to 3\], so it cannot be input "a"'),
        ({"sum": "a", "same": "a"}, '"a" is in two states'),
        (["sum"], "must map outputs to inputs"),
    ],
)
def test_a_wrong_state_is_named(fibonacci, state, words):
    with pytest.raises(tvm_ext.Error, match=words):
        Session(fibonacci, state=state)
