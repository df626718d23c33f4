"""The small programs in tests/cases, each with its bound on transforms."""

import pytest

import tvm_ext
from tests.support import calls, case_module, cases
from tvm_ext.layout import ConvertLayout


@pytest.mark.parametrize("case", cases("layout"))
def test_case(case):
    before = case_module(case)
    desired = case["setup"].get("convert_layout")

    if desired:
        after = ConvertLayout(desired)(before)
    else:
        after = tvm_ext.optimize(before, "llvm -mcpu=core-avx2")

    transforms = calls(after, "layout_transform")
    new_transposes = max(len(calls(after, "transpose")) - len(calls(before, "transpose")), 0)
    assert len(transforms) + new_transposes <= case["expect"]["max_layout_transforms"]
    moved = sum(node.tensor.elements for node in transforms)
    assert moved <= case["expect"].get("max_transformed_elements", moved)
    convolutions = [node for node in calls(after) if "conv2d" in node.op]
    layouts = {node.attrs["out_layout"] or node.attrs["data_layout"] for node in convolutions}
    assert layouts == {desired["nn.conv2d"][0] if desired else "NCHW8c"}
    tvm_ext.assert_equivalent(before, after, atol=1e-3)
