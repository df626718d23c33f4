"""Judging a build by its model's own runtime, and by how far that runtime differs from itself."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import tvm
from tvm import relay

from tvm_ext.checking.comparison import (
    Mismatch,
    Outputs,
    difference,
    is_among,
    largest_error,
    reordering,
)
from tvm_ext.checking.peers import LITERT, TUNINGS, Peer
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.fixed_inputs import models_inputs
from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.support.errors import Error, summarize

# Where floats are rounded to 8 bits, a last bit moves a value by a step, and later layers see it.
_ROUNDED_TOLERANCE = 5e-2
# A tenth of what floats may differ by. It tips the ties that a sound build tips, as of an ArgMax.
_NUDGE = 1e-4
_NUDGE_ULPS = 4  # where rounding to 8 bits magnifies it: the error of a sum or a polynomial
_UNOPTIMISED = "unoptimised TVM"
Inputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Subject:
    """What a judgement needs to know of a module."""

    rounds_floats: bool
    arithmetic: Arithmetic
    models_inputs: Callable[[Inputs], Inputs]
    unoptimised: Callable[[Inputs], Outputs]

    @staticmethod
    def of(mod: tvm.IRModule, unoptimised: Callable[[Inputs], Outputs] | None = None) -> "Subject":
        """Given another way to run the model on stock TVM, it does not keep the module alive."""
        main = mod["main"]
        all_inputs = partial(models_inputs, relay.Function([], relay.Tuple([]), attrs=main.attrs))
        run = unoptimised or partial(evaluate, mod)
        return Subject(_rounds_floats(mod), arithmetic_of(main), all_inputs, run)


class Reference:
    """What a model gives on these inputs. Raises `Error` if nothing can run it.

    It is the first of `tunings` that runs; None is unoptimised TVM.
    """

    def __init__(
        self,
        subject: Subject,
        peer: Peer,
        inputs: Inputs,
        tunings: Sequence[int | None] = (*TUNINGS, None),
    ) -> None:
        self._subject, self._peer, self._inputs = subject, peer, inputs
        self.spread = 0.0  # among the references, if a judgement needed more than one
        for self.tuning in tunings:
            self.name = _UNOPTIMISED if self.tuning is None else peer.name
            try:
                self.outputs = self._run(inputs, self.tuning)
                return
            except Exception as failure:  # not installed, or it lacks an operator
                reason = summarize(failure)
        raise Error(reason)

    def _run(self, inputs: Inputs, tuned: int | None) -> Outputs:
        if tuned is None:
            return self._subject.unoptimised(inputs)
        return self._peer.run(self._subject.models_inputs(inputs), tuned)

    def judge(self, outputs: Outputs) -> float:
        """The largest error of a sound build, as a share of the largest value; else `Mismatch`."""
        rounds = self._subject.rounds_floats
        tolerance = partial(reordering, at_least=_ROUNDED_TOLERANCE if rounds else 0)
        if not (found := difference(self.outputs, outputs, tolerance)):
            return largest_error(self.outputs, outputs)
        runs = [self.outputs, *self._tuned]
        if self.name == LITERT and not rounds:
            # Its kernels then differ in what they compute, which says nothing about noise.
            for run in self._tuned:
                if not difference(run, outputs, tolerance):
                    return largest_error(run, outputs)
            runs = [self.outputs]
        if rounds or self._subject.arithmetic is not Arithmetic.LITERT:
            runs += self._nudged
        self.spread = max(largest_error(self.outputs, run) for run in runs)
        if len(outputs) == len(self.outputs) and all(
            any(not difference([want], [got], tolerance) for want in references)
            or is_among(references, got, tolerance)
            for got, *references in zip(outputs, *runs, strict=True)
        ):
            return min(largest_error(run, outputs) for run in runs)
        own = f" ({self.name} differs from itself by {self.spread:.2g})" if self.spread else ""
        raise Mismatch(f"against {self.name}, {found}{own}")

    @cached_property
    def _tuned(self) -> list[Outputs]:
        """The outputs of the runtime's faster kernels."""
        runs: list[Outputs] = []
        for tuned in () if self.tuning is None else TUNINGS[self.tuning + 1 :]:
            with contextlib.suppress(Exception):  # these kernels refuse the model
                runs.append(self._run(self._inputs, tuned))
        return [run for run in runs if _types(run) == _types(self.outputs)]

    @cached_property
    def _nudged(self) -> list[Outputs]:
        """The outputs where the inputs' last bits differ, which shows what rounding can do."""
        rng, nudged = np.random.default_rng(0), {}
        least = 0 if self._subject.rounds_floats else _NUDGE
        for name, x in self._inputs.items():
            if x.dtype.kind == "f":
                share = max(least, _NUDGE_ULPS * float(np.finfo(x.dtype).eps))
                nudged[name] = np.asarray(x * rng.uniform(1 - share, 1 + share, x.shape), x.dtype)
        if not nudged:
            return []
        run = self._run({**self._inputs, **nudged}, self.tuning)
        return [run] if _types(run) == _types(self.outputs) else []


def _types(outputs: Outputs) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(output.shape, output.dtype) for output in outputs]


def _rounds_floats(mod: tvm.IRModule) -> bool:
    """Whether it rounds computed floats. Integer TFLite models do not, and so are bit-exact."""
    roundings = Graph.of(mod["main"].body).calls("qnn.quantize", "round")
    if arithmetic_of(mod["main"]) is Arithmetic.LITERT:
        return any(call.inputs[0].kind is not Kind.VAR for call in roundings)
    return bool(roundings)
