"""The two pictures over a run's kernels: where tensors lie in the arena, and the time of each."""

from collections.abc import Callable
from typing import Any

from tvm_ext.report.markup import Markup, tag
from tvm_ext.report.tables import spell_layers
from tvm_ext.support.text import spell_bytes, spell_seconds

_LEFT, _TOP, _WIDTH, _HEIGHT = 90, 24, 990, 260
_BOTTOM, _RIGHT = _TOP + _HEIGHT, _LEFT + _WIDTH


def draw_arena(memory: dict[str, Any], steps: int) -> Markup:
    top, step_width = memory["arena_bytes"], _WIDTH / steps
    shapes = []
    for buffer in memory["buffers"]:
        if buffer["home"] == "arena":
            name = spell_layers(buffer["layers"]) or buffer["node"]
            kind = "in-place" if buffer["in_place"] else buffer["kind"]
            shapes.append(
                tag(
                    "rect",
                    tag("title", f"{name}: {spell_bytes(buffer['size_bytes'])}, {kind}"),
                    x=_LEFT + buffer["first_step"] * step_width,
                    y=_level(buffer["offset"] + buffer["size_bytes"], top),
                    width=(buffer["last_step"] - buffer["first_step"] + 1) * step_width,
                    height=max(0.5, _HEIGHT * buffer["size_bytes"] / top),
                    class_=kind,
                )
            )
    y = _level(memory["lower_bound_bytes"], top)
    shapes.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="bound"))
    bound = f"lower bound, {spell_bytes(memory['lower_bound_bytes'])}"
    shapes.append(tag("text", bound, x=_RIGHT, y=y - 6, text_anchor="end"))
    if peak := memory["peak"]:
        x = _LEFT + (peak["step"] + 0.5) * step_width
        shapes.append(tag("line", x1=x, x2=x, y1=_TOP - 8, y2=_BOTTOM, class_="bound"))
    return _chart("arena", shapes, steps, lambda share: spell_bytes(round(share * top)))


def draw_times(kernels: list[dict[str, Any]]) -> Markup:
    top, step_width = max(kernel["seconds"] or 0 for kernel in kernels), _WIDTH / len(kernels)
    bars = []
    for step, kernel in enumerate(kernels):
        seconds = kernel["seconds"] or 0
        name = f"{spell_layers(kernel['layers'])} ({kernel['name']})".strip()
        bars.append(
            tag(
                "rect",
                tag("title", f"{name}: {spell_seconds(seconds)}"),
                x=_LEFT + (step + 0.1) * step_width,
                y=_level(seconds, top),
                width=0.8 * step_width,
                height=_BOTTOM - _level(seconds, top),
                class_=kernel["kind"],
            )
        )
    return _chart("times", bars, len(kernels), lambda share: spell_seconds(share * top))


def _level(value: float, top: float) -> float:
    return _BOTTOM - _HEIGHT * value / top


def _chart(name: str, shapes: list[Markup], steps: int, spell: Callable[[float], str]) -> Markup:
    axes = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = _level(share, 1)
        axes.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid"))
        axes.append(tag("text", spell(share), x=_LEFT - 8, y=y + 4, text_anchor="end"))
    for step in range(0, steps, -(-steps // 12)):
        x = _LEFT + (step + 0.5) * _WIDTH / steps
        axes.append(tag("text", str(step), x=x, y=_BOTTOM + 16, text_anchor="middle"))
    caption = "kernels, in the order of running"
    axes.append(tag("text", caption, x=_LEFT + _WIDTH / 2, y=_BOTTOM + 34, text_anchor="middle"))
    box = f"0 0 {_RIGHT + 10} {_BOTTOM + 42}"
    return tag("svg", *axes, *shapes, viewBox=box, class_=f"chart {name}", role="img")
