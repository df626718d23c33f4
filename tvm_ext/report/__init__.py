"""What a build did and why: recorded by a pass instrument, shown as tables or as a page."""

from tvm_ext.report.dump import Dump
from tvm_ext.report.instrument import Report, check_name
from tvm_ext.report.structure import count_transforms
from tvm_ext.report.tables import Table, kernel_table

__all__ = ["Dump", "Report", "Table", "check_name", "count_transforms", "kernel_table"]
