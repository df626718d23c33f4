"""Random graphs at random lengths, in a changing order, against ONNX Runtime."""

import pytest

import tvm_ext
from tests.kernels.graphs import TARGETS
from tests.lengths.graphs import (
    BOUNDS,
    LAYERS,
    attention,
    dense,
    joined,
    pooled,
    positions,
    random_inputs,
    random_model,
    sliced,
)
from tests.lengths.support import assert_matches_at_all, assert_same, compiled, on_the_vm, peer


@pytest.mark.parametrize("seed", range(3))
def test_one_library_serves_every_length(seed, tmp_path):
    model, channels = random_model(tmp_path, seed, (*LAYERS[seed::3], attention))
    library, _ = compiled(model, BOUNDS, TARGETS[seed % len(TARGETS)])
    assert_matches_at_all(model, library, random_inputs(seed, channels, 12))


def test_without_bounds_the_vm_runs_it(tmp_path):
    model, channels = random_model(tmp_path, 1, (dense, joined, sliced, positions, pooled))
    machine, reference = on_the_vm(model), peer(model)
    for inputs in random_inputs(0, channels, 3):
        assert_same(reference(inputs), machine(inputs))
    with pytest.raises(tvm_ext.Error, match=r"graph executor cannot run this module.*for the VM"):
        tvm_ext.build(tvm_ext.load(model)[0])
