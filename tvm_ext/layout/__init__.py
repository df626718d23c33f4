"""Choosing the layout of every tensor at once, so that few transforms remain."""

from tvm_ext.layout.converting import ConvertLayout
from tvm_ext.layout.custom import register_layout_rule
from tvm_ext.layout.gathering import GatherChannels
from tvm_ext.layout.packing import PackLayouts
from tvm_ext.layout.sinking import SinkLayoutTransforms

__all__ = [
    "ConvertLayout",
    "GatherChannels",
    "PackLayouts",
    "SinkLayoutTransforms",
    "register_layout_rule",
]
