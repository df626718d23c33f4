"""Comparing a library's values with a reference."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tvm_ext.checking.comparison import Mismatch, proves_nothing
from tvm_ext.checking.peers import TUNINGS, Peer
from tvm_ext.checking.reference import Reference, Subject
from tvm_ext.support.errors import Error

Runner = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]
Trials = tuple[Subject, Sequence[Mapping[str, np.ndarray]]]  # a module, and inputs for it
_LARGE_BYTES = 16 << 20


def check(runners: Sequence[Runner], trials: Iterable[Trials], options: Namespace) -> str:
    """A sentence on how each runner's outputs compare with the reference's, on all the inputs."""
    peer, errors, name, obstacle, spread = Peer(options.model, options.signature), [], "", "", 0.0
    for subject, feeds in trials:
        tunings: Sequence[int | None] = (*TUNINGS, None)
        # All before the reference loads the weights, so that the two are not in memory together.
        pending = [[[*map(_set_aside, run(inputs))] for run in runners] for inputs in feeds]
        for inputs in feeds:
            results = pending.pop(0)
            try:
                reference = Reference(subject, peer, inputs, tunings)
            except Error as refusal:
                who = "no reference runs this model" if tunings[1:] else f"{name} refuses them"
                obstacle = f"{who} ({refusal})"
                continue
            # Lengths that this one refuses are likely outside what the model is for.
            name, tunings = reference.name, [reference.tuning]
            if proves_nothing(reference.outputs):
                obstacle = f"{name} gives only NaN on these inputs. Give others with --input."
                continue
            try:
                errors.append(max(map(reference.judge, results)))
            except Mismatch as found:
                raise Error(
                    f"{options.model}: {found}. Nothing was written. If random inputs do not suit "
                    "the model, give real ones with --input; --no-check skips the check."
                ) from found
            spread = max(spread, reference.spread)
            del reference, results  # at the bounds they may be as large as the model
    if not errors:
        return f"Not checked: {obstacle}"
    shapes = f" at {len(errors)} shapes" * (len(errors) > 1)
    gist = f"largest error {max(errors):.1e}" if max(errors) else "equal values"
    noise = f", where it differs from itself by {spread:.1e}" * bool(spread)
    rest = f" Others were not checked: {obstacle}" * bool(obstacle)
    return f"Checked against {name}{shapes}: {gist}{noise}.{rest}"


def _set_aside(output: np.ndarray) -> np.ndarray:
    """A large output waits in a file while the reference runs."""
    if output.nbytes < _LARGE_BYTES:
        return output
    with tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(output).data)
        file.flush()
        return np.asarray(np.memmap(file, output.dtype, "r", shape=output.shape))
