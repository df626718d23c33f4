"""Importing the package needs no TVM, yet TVM finds our names in whichever order both come."""

import subprocess
import sys

import pytest
import tvm

import tvm_ext
from tvm_ext.support.registration import FUNCTIONS

USES_ONLY_NAMES = """
x = tvm.relay.var("x", shape=(4,))
mod = tvm.IRModule.from_expr(tvm.relay.reshape(x, (4,)))
mine = tvm.transform.module_pass(lambda m, _: m, 0, "Mine", ["tvm_ext.transform.EliminateNoOps"])
assert isinstance(tvm.transform.Sequential([mine])(mod)["main"].body, tvm.relay.Var)
assert tvm.get_global_func("tir.usmp.algo.tvm_ext")
assert tvm_ext.backends.collecting_regions
"""


def python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_the_package_imports_no_tvm():
    python("import sys, tvm_ext; assert 'build' in dir(tvm_ext) and 'tvm' not in sys.modules")


@pytest.mark.parametrize(
    "imports", ["import tvm, tvm_ext", "import tvm_ext, tvm", "import tvm_ext.ir.graph, tvm"]
)
def test_tvm_finds_our_names_after_the_imports_alone(imports):
    python(imports + USES_ONLY_NAMES)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name.startswith("tvm_ext.")])
def test_each_registered_pass_has_its_name(name):
    needed = {"ApplyRules": [], "ConvertLayout": {}}
    needed |= dict.fromkeys(("AnnotateAndMerge", "ClaimOperators", "Partition"), ("dnnl",))
    arguments = [value for key, value in needed.items() if name.endswith(f".{key}")]
    assert tvm.get_global_func(name)(*arguments).info.name == name


def test_an_unknown_name_is_an_attribute_error():
    assert not any(hasattr(tvm_ext, name) for name in ("nothing", "__main__", "a.b", ""))
