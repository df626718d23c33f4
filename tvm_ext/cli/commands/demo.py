"""`tvm-ext demo`: stock TVM against tvm_ext, on a network that needs no download."""

from argparse import Namespace

from tvm_ext.checking.inputs import input_types
from tvm_ext.cli.arrays import listed
from tvm_ext.cli.building import check_outputs
from tvm_ext.cli.commands.bench import bench_module
from tvm_ext.cli.demo_network import efficient_network
from tvm_ext.cli.terminal import Terminal


def run(options: Namespace, terminal: Terminal) -> None:
    check_outputs(options, options.records)
    mod = efficient_network()
    terminal.say(f"An EfficientNet-style network with seeded weights: {listed(input_types(mod))}.")
    bench_module(mod, options, terminal, against_stock=True)
