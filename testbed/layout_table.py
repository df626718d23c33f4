"""Prints the operator table of docs/layouts.md: python -m testbed.layout_table"""

from tvm_ext.layout.custom import OWN_FAMILY
from tvm_ext.layout.variants import RULES


def table() -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for name, rule in sorted(RULES.items()):
        if rule.family != OWN_FAMILY:
            rows.setdefault((rule.family, rule.packed), []).append(f"`{name}`")
    lines = [f"| {key[0]} | {', '.join(names)} | {key[1]} |" for key, names in sorted(rows.items())]
    return "\n".join(["| Family | Operators | On packed data |", "|---|---|---|", *lines])


if __name__ == "__main__":
    print(table())
