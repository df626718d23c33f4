"""The names and signatures that programs may rely on. Later releases only add to them."""

import inspect
import re

import pytest

import tvm_ext
from tvm_ext import backends, runtime, transform

PUBLIC = {
    tvm_ext: {
        "Error": None,
        "Report": ("(*, verify=False)"),
        "assert_equivalent": (
            "(a, b, *, params=None, inputs=None, rtol=0.001, atol=0.0001, seed=0)"
        ),
        "build": (
            "(mod=None, target=None, target_host=None, executor=None, runtime=None, "
            "workspace_memory_pools=None, constant_memory_pools=None, params=None, "
            "mod_name='default', *, ir_mod=None, backends=(), records=None, "
            "memory_limit_bytes=None, rules=())"
        ),
        "build_standalone": (
            "(mod, path, target=None, *, params=None, name=None, portable=False, cc=None, "
            "backends=(), "
            "records=None, memory_limit_bytes=None, rules=())"
        ),
        "load": ("(path, *, shapes=None, up_to=None, signature=None, fix=None)"),
        "optimize": ("(mod, target=None, *, params=None, backends=(), records=None, rules=())"),
        "transform": None,
        "tune": (
            "(mod, target=None, *, params=None, records, seconds=300, rpc=None, "
            "key=None, progress=None)"
        ),
    },
    transform: {
        "UNSAFE_STOCK_PASSES": None,
        "AnnotateAndMerge": ("(targets)"),
        "ConvertLayout": ("(desired_layouts)"),
        "DeduplicateConstants": ("()"),
        "EliminateNoOps": ("()"),
        "FoldConstants": ("()"),
        "Operator": ("(op, layer, work)"),
        "Partition": ("(targets, *, connected=False, cost=None, mod_name='default')"),
        "Region": ("(target, operators, input_bytes, output_bytes)"),
        "Simplify": ("(*, rules=(), keep_weights=False)"),
        "ApplyRules": ("(rules)"),
        "ClaimOperators": ("(targets)"),
        "FoldScales": ("()"),
        "KeepCustomized": ("(target=None, *, records=True)"),
        "FuseQdq": ("()"),
        "LowerQuantized": ("()"),
        "PackLayouts": ("(block=None)"),
        "PrepareInference": ("()"),
        "ReleaseCustomized": ("(target=None)"),
        "SinkLayoutTransforms": ("()"),
        "TransferCost": (
            "(*, launch_seconds=1e-05, bytes_per_second=4000000000.0, "
            "host_work_per_second=2000000000.0, "
            "target_work_per_second=20000000000.0)"
        ),
        "register_layout_rule": (
            "(op_name, *, axis_attrs=(), layout_attr=None, plain_inputs=(), packed=True)"
        ),
    },
    runtime: {"Session": "(path, threads=None, *, instruction_set=None, state=None)"},
    backends: {
        "NpuRegion": (
            "(*, symbol, accelerator, system_config, memory_mode, vela_version, "
            "operators, inputs, outputs, cycles, sram_bytes, flash_bytes, source, "
            "compiled, dram_bytes=0, optimise='Performance', arena_cache_size=None)"
        ),
        "collecting_regions": ("()"),
        "region_table": ("(regions)"),
        "writing_regions": ("(regions, library)"),
    },
}


def describe(thing):
    if not callable(thing) or thing is tvm_ext.Error:
        return None
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return str(inspect.Signature(bare))


@pytest.mark.parametrize("namespace", PUBLIC, ids=lambda namespace: namespace.__name__)
def test_public_names_and_signatures(namespace):
    found = {name: describe(getattr(namespace, name)) for name in namespace.__all__}
    assert found == PUBLIC[namespace]


def test_a_report_saves_and_converts():
    assert describe(tvm_ext.Report().save) == "(path)"
    assert describe(tvm_ext.Report().to_dict) == "()"


@pytest.mark.parametrize("namespace", PUBLIC, ids=lambda namespace: namespace.__name__)
def test_docstrings_name_every_argument(namespace):
    for name in namespace.__all__:
        if describe(thing := getattr(namespace, name)):
            for argument in inspect.signature(thing).parameters:
                assert re.search(rf"^ +{argument}: |`{argument}`", thing.__doc__, re.M), name
