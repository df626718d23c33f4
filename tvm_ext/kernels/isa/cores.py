"""What the cost model knows about each family of cores. `cores.json` holds the constants.

A cycle is the time of two multiply-adds on whole vectors, whatever the clock does meanwhile.
`python -m benchmarks.latency.fit` measures a family's entry.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_ext.kernels.isa.product import StepCost

TABLE = Path(__file__).with_name("cores.json")


@dataclass(frozen=True)
class Pairing:
    """How a core's adders take a share of a matrix product: see `loops/pairs.py`."""

    vectors: int  # of the widest tile
    run_steps: int  # of which the first two make a pair
    step: StepCost  # on average over a run
    staging_cycles: float  # for each vector of input
    ending_cycles: float  # for each vector of the result


@dataclass(frozen=True)
class Core:
    step: StepCost  # of float32
    l2_bytes_per_cycle: float
    memory_bytes_per_cycle: float  # from beyond the L2 cache
    sweep_cycles: float  # to start one panel on one band: cold lines and mispredicted branches
    transform_cycles: float  # of Winograd's, for a vector at a point, and each pixel of a side
    pairing: Pairing | None = None

    @staticmethod
    def read(entry: dict[str, Any]) -> "Core":
        fields = {**entry, "step": StepCost(**entry["step"])}
        if pairing := entry.get("pairing"):
            fields["pairing"] = Pairing(**pairing | {"step": StepCost(**pairing["step"])})
        return Core(**fields)


@functools.cache
def core_of(model: str, lanes: int) -> Core:
    """By LLVM's name for the CPU. An entry gives only what differs from the first."""
    default, *families = json.loads(TABLE.read_text(encoding="utf-8"))
    own = (family for family in families if model in family["cpus"] and lanes == family["lanes"])
    return Core.read(default["core"] | next(own, default)["core"])


GENERIC = core_of("", 0)
