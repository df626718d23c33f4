"""Single operators that give back their input."""

from tvm.relay.dataflow_pattern import DFPattern

from tvm_ext.ir.operators import RESHAPES, Family, named
from tvm_ext.ir.operators.numpy_moves import permutation
from tvm_ext.ir.slices import read_slice
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term


class Identity(Rule):
    """op(x) -> x, when the type stays and `changes_nothing` agrees."""

    ops: tuple[str, ...]

    def matches(self) -> DFPattern:
        return call_of(self.ops)

    def changes_nothing(self, root: Term) -> bool:
        return True

    def replace(self, root: Term) -> Term | None:
        data = root.inputs[0]
        return data if data.type == root.type and self.changes_nothing(root) else None


class DropIdentityReshape(Identity):
    """reshape(x) -> x, when the shape stays; squeeze, flatten and their kin too. Bit-exact."""

    ops = RESHAPES


class DropIdentityCast(Identity):
    """cast(x) -> x, when the dtype stays. Bit-exact."""

    ops = ("cast", *named(Family.RETYPE))
    needs_static_shapes = False

    def changes_nothing(self, root: Term) -> bool:
        if root.type is not None:
            return True
        data = root.inputs[0].node
        both = [node.expr.checked_type.dtype for node in (root.node, data) if node]
        return len(both) == 2 and both[0] == both[1]


class DropIdentityTile(Identity):
    """tile(x) or repeat(x) -> x, when every count is one. Bit-exact."""

    ops = ("tile", "repeat")


class DropIdentityBroadcast(Identity):
    """broadcast_to(x) -> x, when x has that shape already. Bit-exact."""

    ops = named(Family.BROADCAST)


class DropIdentityTranspose(Rule):
    """transpose(x) -> x, when every axis keeps its place. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of("transpose")

    def replace(self, root: Term) -> Term | None:
        rank = len(root.attrs["axes"] or ()) or (len(root.shape) if root.type else None)
        if rank is None or permutation(root.attrs, rank) != tuple(range(rank)):
            return None
        return root.inputs[0]


class DropIdentityRepack(Rule):
    """layout_transform(x) -> x, when both layouts are the same. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of("layout_transform")

    def replace(self, root: Term) -> Term | None:
        return root.inputs[0] if root.attrs["src_layout"] == root.attrs["dst_layout"] else None


class DropIdentityPad(Identity):
    """pad(x) -> x, when every width is zero; widths that add up to zero shift x. Bit-exact."""

    ops = ("nn.pad", "nn.mirror_pad")
    needs_static_shapes = False

    def changes_nothing(self, root: Term) -> bool:
        return all(width == 0 for pair in root.attrs["pad_width"] for width in pair)


class DropIdentitySlice(Identity):
    """strided_slice(x) -> x, when it takes everything and reverses nothing. Bit-exact."""

    ops: tuple[str, ...] = ("strided_slice", "slice_like")

    def changes_nothing(self, root: Term) -> bool:
        return read_slice(root) == tuple(map(range, root.shape))


class DropIdentityTake(DropIdentitySlice):
    """take(x, [0, 1, ...], axis) -> x, when the indices count the whole axis. Bit-exact."""

    ops = ("take",)


class DropIdentityPool(Identity):
    """pool(x) -> x, when each window is one element.

    Bit-exact for finite x, but that TVM's average turns -0.0 into 0.0.
    """

    ops = named(Family.POOL)

    def changes_nothing(self, root: Term) -> bool:
        attrs = root.attrs
        if attrs["out_layout"] not in ("", attrs["layout"]):
            return False
        sizes = (*attrs.get("pool_size", ()), *attrs.get("strides", ()))
        return all(size == 1 for size in sizes) and not any(attrs.get("padding", ()))


RULES = (
    DropIdentityReshape,
    DropIdentityCast,
    DropIdentityTile,
    DropIdentityBroadcast,
    DropIdentityTranspose,
    DropIdentityRepack,
    DropIdentityPad,
    DropIdentitySlice,
    DropIdentityTake,
    DropIdentityPool,
)
