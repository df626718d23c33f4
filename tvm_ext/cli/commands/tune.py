"""`tvm-ext tune`: measure kernel choices into a records file."""

from argparse import Namespace

from tvm_ext.cli.building import load_model, obstacle_to_target
from tvm_ext.cli.terminal import Terminal
from tvm_ext.pipeline import tune
from tvm_ext.support.errors import Error
from tvm_ext.support.target import resolve_target


def run(options: Namespace, terminal: Terminal) -> None:
    if (options.rpc is None) != (options.key is None):
        raise Error("--rpc and --key go together, as in --rpc 127.0.0.1:9190 --key board.")
    target = resolve_target(options.target)
    if options.rpc is None and (obstacle := obstacle_to_target(target)):
        raise Error(f"cannot time this target: {obstacle}. Reach a board with --rpc and --key.")
    mod = load_model(options, terminal)
    with terminal.step("Tuning") as advance:
        summary = tune(
            mod,
            target,
            records=options.records,
            seconds=options.seconds,
            rpc=options.rpc,
            key=options.key,
            progress=advance,
        )
    terminal.say(str(summary))
    terminal.say(f"The measurements are in {options.records}. Give it to compile as --records.")
