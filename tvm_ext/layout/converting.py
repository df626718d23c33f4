"""`ConvertLayout`: the named operators in the asked layouts, and the rest chosen around them."""

import re
from collections.abc import Mapping, Sequence

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph
from tvm_ext.ir.layouts import Layout, letters_of
from tvm_ext.ir.passes import PREFIX, module_pass, open_functions, rewrite_functions
from tvm_ext.layout.convolutions import CONVOLUTIONS, Packable
from tvm_ext.layout.dataflow import Dataflow, Operation, known_operator
from tvm_ext.layout.hooks import Consultation, has_hook
from tvm_ext.layout.planning import PREFERENCE, Goal, followers
from tvm_ext.layout.rewriting import place_layouts
from tvm_ext.layout.rules.quantized import has_foreign_rounding
from tvm_ext.layout.variants import RULES, Refusal, Variant, as_written, relation_of
from tvm_ext.support.errors import Error, explained

_PACKED = re.compile(r"NCH?W(\d+)c")
_Desired = Mapping[str, list[str]]


def ConvertLayout(desired_layouts: Mapping[str, Sequence[str]]) -> tvm.transform.Pass:
    """Run the named operators in the given layouts; takes what TVM's pass of this name takes.

    ConvertLayout({"nn.conv2d": ["NCHW8c", "default"]}) makes, of an NHWC model,
    layout_transform(relu(contrib_conv2d_NCHWc(layout_transform(x), packed w)))

    Integer results keep their bits; float sums may be taken in another order.

    Args:
        desired_layouts: For each operator's name, its data layout and its kernel layout or
            "default".
    """
    desired = _checked(desired_layouts)
    return module_pass("ConvertLayout", lambda mod: _convert_module(mod, desired))


def _checked(desired_layouts: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    example = 'as in {"nn.conv2d": ["NCHW8c", "default"]}'
    if not isinstance(desired_layouts, Mapping | tvm.ir.container.Map):
        raise Error(f"ConvertLayout got {desired_layouts!r}. Map operators to layouts, {example}.")
    desired = {}
    for name, layouts in desired_layouts.items():
        known_operator(name)
        if not isinstance(layouts, list | tuple | tvm.ir.Array) or not len(layouts):
            raise Error(f"{name}: {layouts!r} is no list of layouts. Give one, {example}.")
        for number, text in enumerate(layouts):
            if not isinstance(text, str) or not (
                Layout.parse(text) or (number and text == "default")
            ):
                raise Error(
                    f'{name}: "{text}" is no {"layout" if number else "data layout"}. Write each '
                    "axis once as a capital, and a block as a number and a small letter, "
                    f"{example}."
                )
        desired[str(name)] = [str(text) for text in layouts]
    return desired


def _convert_module(mod: tvm.IRModule, desired: _Desired) -> tvm.IRModule:
    foreign = has_foreign_rounding(mod)
    if not (foreign and _packs_qnn_convolutions(mod, desired)):
        return rewrite_functions(mod, lambda graph: _convert(graph, desired, {}, not foreign))
    # No qnn operator runs on packed channels, and only this pass knows the model's rounding.
    mod = tvm.get_global_func(PREFIX + "LowerQuantized")()(mod)
    lowered = {name[1:]: layouts for name, layouts in desired.items() if name.startswith("qnn.")}
    return rewrite_functions(mod, lambda graph: _convert(graph, desired, lowered, True))


def _packs_qnn_convolutions(mod: tvm.IRModule, desired: _Desired) -> bool:
    layouts = desired.get("qnn.conv2d")
    if layouts is None or not _PACKED.fullmatch(layouts[0]):
        return False
    for _, function in open_functions(mod):
        for op in Dataflow(Graph.of(function.body)).operations[:-1]:
            if op.name == "qnn.conv2d" and op.is_readable:
                with relay.transform.LayoutConfig():
                    return Consultation(op, layouts, packing=True).is_unfit_to_pack()
    return False


def _convert(graph: Graph, desired: _Desired, lowered: _Desired, may_expand: bool) -> relay.Expr:
    """`lowered` has the layouts for integer operators that were qnn operators."""
    if not desired or not graph.calls(*desired, *lowered):
        return graph.result.expr
    flow = Dataflow(graph)

    def ways(op: Operation) -> list[Variant]:
        was_qnn = op.name in lowered and op.is_readable and "int" in op.results[0].dtype
        if op.is_readable and (layouts := (lowered if was_qnn else desired).get(op.name)):
            what = f"cannot convert {op.name} to {layouts}"
            with explained(what, "Ask for layouts that the operator supports."):
                variant = _asked_variant(op, layouts, ask_hook=not was_qnn)
            return [variant] if variant else []
        return []

    def mirrored_ways(op: Operation) -> list[Variant]:
        with relay.transform.LayoutConfig():  # the user's has counted this layer already
            return ways(op)

    pinned = {op: found for op in flow.operations[:-1] if (found := ways(op))}
    following = followers(flow, pinned)

    def parts_from_leader(op: Operation, variant: Variant) -> int:
        """At equal cost a transform goes last, so that the arithmetic before it still fuses."""
        follows = op in following and op not in pinned and RULES[op.name].computes
        return PREFERENCE if follows and variant.emit is None else 0

    goal = Goal(
        pinned, surcharge=parts_from_leader, may_expand=may_expand, mirrored_ways=mirrored_ways
    )
    return place_layouts(flow, goal)


def _asked_variant(op: Operation, layouts: list[str], *, ask_hook: bool) -> Variant | None:
    packed = _PACKED.fullmatch(layouts[0])
    if ask_hook and has_hook(op) and len(op.operands) == len(op.node.inputs):
        consultation = Consultation(op, layouts, packing=packed is not None)
        if packed is None or not consultation.is_unfit_to_pack():
            return consultation.variant()
    if op.name in CONVOLUTIONS:
        return _packed_convolution(op, layouts, int(packed[1])) if packed else None
    relation = relation_of(op)
    if "layout" not in op.attrs or isinstance(relation, Refusal):
        return None
    written = op.attrs["layout"]
    if written != letters_of(written):
        return as_written(op)
    layout = Layout.parse(layouts[0], written)
    if layout is None:
        raise ValueError(f"its data has the axes {written}")
    if layout.is_plain or (layout.is_packed and op.is_dynamic):
        return as_written(op)
    variant = relation(0, layout)
    if isinstance(variant, Refusal):
        raise ValueError(variant)
    return variant


def _packed_convolution(op: Operation, layouts: list[str], block: int) -> Variant:
    """TVM's packed kernels read only OIHW{i}i{o}o, so a kernel layout just chooses `o`."""
    axes = {"nn.conv1d": "IOW"}.get(op.name, "HIOW")
    data, kernel = layouts if len(layouts) == 2 else ("", "")
    if ("H" in data) != ("H" in axes) or not (kernel == "default" or Layout.parse(kernel, axes)):
        raise ValueError(f"it takes a data layout and a kernel layout with the axes {axes}")
    convolution = Packable.read(op)
    if convolution is None:
        return as_written(op)
    asked = re.search(r"(\d+)o", kernel)
    if asked and convolution.found.groups == 1:
        return convolution.packed(int(asked[1]), input_block=block)
    return convolution.packed(block)
