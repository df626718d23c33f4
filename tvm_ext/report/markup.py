"""Writing HTML and SVG so that text is escaped unless `tag` made it."""

import html

from tvm_ext.support.text import printable


class Markup(str):
    """Finished markup."""


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """`class_` is written "class", and `text_anchor` "text-anchor"."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{spelled}>{joined(*children)}</{name}>")


def joined(*children: str) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else _value(c) for c in children))


def _value(value: str | float) -> str:
    if isinstance(value, str):
        return html.escape(printable(value))
    return f"{value:.2f}".rstrip("0").rstrip(".")
