"""The types of the C interface, version 1, as ctypes sees them."""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p

VERSION = 1
MOST_AXES = 8
MESSAGE_BYTES = 512
TENSOR = struct.Struct(f"@PNi{MOST_AXES}q")  # far quicker to fill than a ctypes structure


class Axis(ctypes.Structure):
    _fields_ = (("extent", c_int64), ("bound", c_int64), ("name", c_char_p))


class Port(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("dtype", c_char_p)),
        *(("element_bytes", c_size_t), ("largest_bytes", c_size_t)),
        *(("rank", c_int32), ("axes", POINTER(Axis))),
    )


class Model(ctypes.Structure):
    _fields_ = (
        *(("version", c_int32), ("input_count", c_int32), ("output_count", c_int32)),
        *(("name", c_char_p), ("inputs", POINTER(Port)), ("outputs", POINTER(Port))),
        ("instruction_sets", POINTER(c_char_p)),
    )


class State(ctypes.Structure):
    _fields_ = (("output", c_int32), ("input", c_int32))


class Options(ctypes.Structure):
    _fields_ = (
        *(("threads", c_int32), ("arena", c_void_p), ("arena_bytes", c_size_t)),
        *(("instruction_set", c_char_p), ("states", POINTER(State)), ("state_count", c_size_t)),
    )


# By the end of their names: the result, then the arguments.
FUNCTIONS = {
    "create": (ctypes.c_int, POINTER(Options), POINTER(c_void_p), c_void_p),
    "options": (Options, c_void_p),
    "shapes": (ctypes.c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "run": (ctypes.c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "destroy": (None, c_void_p),
}
