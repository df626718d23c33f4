"""A small network that uses all of the runtime, and C programs against libraries."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
from tvm import relay

import tvm_ext
from tests.kernels.graphs import Maker
from tests.support import module, unavailable
from tvm_ext.ir.output_names import with_output_names
from tvm_ext.runtime import Session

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


def output_of(*command, status=0, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def keeping_sources(folder):
    """A stand-in for cc that leaves a library's C source in the folder, for the sanitizers."""
    (cc := folder / "cc").write_text(f'#!/bin/sh\ncp tvm_ext_*.c "{folder}"\nexec gcc "$@"\n')
    cc.chmod(0o755)
    return str(cc)


def build_for_contract(folder, target=None, **options):
    """The two libraries that contract.c links with. The second sorts too."""
    tvm_ext.build_standalone(network(), folder / "libnet.a", target, **options)
    sorting = module(relay.sort(relay.var("x", shape=(2,))))
    tvm_ext.build_standalone(sorting, folder / "other.a", target, cc=options.get("cc"))


def link_contract(folder, *compiler):
    libraries = (folder / "libnet.a", folder / "other.a", "-lm", "-lpthread")
    output_of(
        *compiler,
        "-Wl,--wrap=malloc,--wrap=calloc,--wrap=mmap",
        HERE / "contract.c",
        f"-I{folder}",
        *libraries,
        "-o",
        folder / "contract",
    )
    return folder / "contract"


def link_on_files(compiler, library):
    program = library.with_name("on_files")
    output_of(compiler, HERE / "on_files.c", f"-I{library.parent}", library, "-o", program)
    return program


def assert_prints_the_scores(built, *command):
    """Returns the instruction set that contract.c printed before them."""
    ramp = (np.arange(3 * 24 * 24, dtype="float32") % 17 / 8 - 1).reshape(1, 3, 24, 24)
    chosen, *printed = output_of(*command).split()
    expected = Session(built.library).run({IMAGE: ramp})[SCORES][0]
    np.testing.assert_allclose(np.array(printed, "float32"), expected, rtol=1e-4, atol=1e-5)
    return chosen
