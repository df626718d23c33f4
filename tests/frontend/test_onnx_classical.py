"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import pytest

import tvm_ext
from testbed.interpreter import interpret
from tests.frontend.onnx_classical import ESTIMATORS, FEATURES, INPUTS, forest
from tests.frontend.onnx_files import assert_lines_match, write_lines


def test_estimators_and_encoders(tmp_path):
    assert_lines_match(tmp_path, ESTIMATORS + FEATURES, INPUTS, ml=4, run=interpret)


def test_a_compiled_forest(tmp_path):
    line = forest("Classifier", 3, 'classlabels_int64s=[5, 7, 9], post_transform="SOFTMAX"')
    assert_lines_match(tmp_path, [line], INPUTS, ml=3)


def test_labels_that_are_strings_are_refused(tmp_path):
    line = forest("Classifier", 3, 'classlabels_strings=["a", "b", "c"]')
    with pytest.raises(tvm_ext.Error, match="labels that are strings are not supported"):
        tvm_ext.load(write_lines(tmp_path, [line], INPUTS, ml=3)[0])


def test_features_and_trees(tmp_path):
    tree = (
        "n_targets=3, tree_roots=[0, 2], nodes_featureids=[0, 1, 0],"
        " nodes_modes=uint8[3] {3, 1, 5}, nodes_splits=float[3] {0, 0, 0.5},"
        " nodes_truenodeids=[1, 0, 3], nodes_trueleafs=[0, 1, 1],"
        " nodes_falsenodeids=[2, 1, 4], nodes_falseleafs=[1, 1, 1], leaf_targetids=[0, 1, 0, 0, 1],"
        " leaf_weights=float[5] {-1, 2, -3, -4, 5}, nodes_missing_value_tracks_true=[1, 0, 0]"
    )
    lines = [
        *(f"ai.onnx.ml.TreeEnsemble<{tree}, aggregate_function={n}>(x)" for n in range(4)),
        *(f'ai.onnx.ml.Normalizer<norm="{norm}">(rows)' for norm in ("MAX", "L1", "L2")),
        "ai.onnx.ml.Imputer<replaced_value_float=0.5, imputed_value_floats=[7.0, 8.0]>(x)",
        "ai.onnx.ml.Imputer<replaced_value_int64=3, imputed_value_int64s=[7]>(counts)",
        "ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[3.0, 4.0]>(counts)",
    ]
    inputs = {"x": np.float32([[np.nan, -1], [0.5, 0.5], [-1, 2]]), "counts": np.int64([[3, 4]])}
    inputs["rows"] = np.float32([[0, 0], [-3, 4], [-1, -2]])
    assert_lines_match(tmp_path, lines, inputs, run=interpret)
