"""A small network that uses all of the runtime, and C programs against libraries."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
from tvm import relay

from tests.kernels.graphs import Maker
from tests.support import module, unavailable
from tvm_ext.ir.output_names import with_output_names

HERE = Path(__file__).parent
IMAGE, SCORES, BEST = "image:0", 'sco*/res "??/ é\n', "best"


def named(mod, *names):
    mod["main"] = with_output_names(mod["main"], names)
    return mod


def network(side=24, channels=32, seed=0):
    """Parallel kernels with large scratch, a sort, and names that C must not read as code."""
    make = Maker(seed)
    x = relay.var(IMAGE, shape=(1, 3, side, side))
    x = relay.nn.relu(make.conv(x, 3, channels, 3, padding=1))
    x = relay.nn.relu(make.conv(x, channels, channels, 3, padding=1))
    scores = relay.nn.dense(relay.mean(x, axis=(2, 3)), make.weight(10, channels))
    best = relay.topk(scores, 3, ret_type="indices", dtype="int64")
    return named(module(relay.Tuple([scores, best])), SCORES, BEST)


def image(side=24, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (1, 3, side, side)).astype("float32")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            unavailable(f"needs {program}: run ci/system-packages.sh")


def output_of(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
