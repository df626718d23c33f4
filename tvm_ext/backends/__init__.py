"""Our own back ends. Each is imported, and registered with TVM, when it is first named."""

from tvm_ext.backends.backend import Backend
from tvm_ext.backends.npu_files import NpuRegion, collecting_regions, region_table, writing_regions

__all__ = ["NpuRegion", "collecting_regions", "region_table", "writing_regions"]


def find(name: str) -> Backend | None:
    """Our back end of this name, if there is one."""
    if name == "dnnl":
        from tvm_ext.backends.dnnl import Dnnl

        return Dnnl()
    if name.startswith("ethos-u"):
        from tvm_ext.backends.ethos_u import EthosU

        return EthosU(name)
    return None
