"""examples/firmware, as its Makefile says to use it."""

import re
import sys

import numpy as np

from testbed import firmware
from tests.standalone.support import output_of, require
from tests.support import shared
from tvm_ext.checking.peers import run_litert


def test_it_prints_the_footprint_and_literts_scores(tmp_path):
    require("make")
    model = shared("models/tiny_kws_int8.tflite")
    words = f"MODEL={model}", f"TVM_EXT={sys.executable} -m tvm_ext"
    printed = output_of(
        "make", "-sf", firmware.EXAMPLE / "Makefile", "run", *words, cwd=tmp_path, input=""
    )
    assert re.search(r"Flash: \d.* RAM: \d.* Stack: \d", printed)
    ramp = (np.arange(490) % 200 - 100).astype("int8").reshape(1, 49, 10, 1)
    (expected,) = run_litert(model.read_bytes(), {"features": ramp})
    assert printed.split()[-12:] == list(map(str, expected.flat))
