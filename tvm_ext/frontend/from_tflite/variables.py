"""Resource variables. A compiled model keeps nothing between runs, so none may carry state."""

from tvm_ext.ir.builder import Tensor
from tvm_ext.support.errors import Unsupported


class Variables:
    def __init__(self) -> None:
        self._handles: dict[object, int] = {}
        self._values: dict[int, Tensor] = {}
        self._assigned: set[int] = set()  # in this run
        self._inherited: set[int] = set()  # read before that
        self.assignments = 0

    def handle(self, name: object) -> int:
        return self._handles.setdefault(name, len(self._handles))

    def read(self, handle: int) -> Tensor:
        if handle not in self._values:
            raise Unsupported("a variable that another signature assigns is not supported")
        if handle not in self._assigned:
            self._inherited.add(handle)
        return self._values[handle]

    def assign(self, handle: int, value: Tensor) -> None:
        if handle in self._inherited:
            raise Unsupported("a variable that carries state to the next run is not supported")
        self._values[handle] = value
        self._assigned.add(handle)
        self.assignments += 1

    def end_initialization(self) -> None:
        self._assigned.clear()
