"""The benchmark's results as Markdown tables and a chart."""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks.latency.measure import PEERS
from benchmarks.models.catalogue import INT8, QUANTIZED

Result = dict  # of one model: name, group, compiled {engine: facts}, runs {threads: {engine: ...}}
Column = Callable[[Result], float | None]


def _table(results: list[Result], columns: dict[str, tuple[Column, str]]) -> Iterator[str]:
    """A column whose title starts with "÷" is a ratio, and gets a geometric mean for each group."""
    shown = {title: c for title, c in columns.items() if any(c[0](r) is not None for r in results)}
    yield "| Model | " + " | ".join(shown) + " |\n|---" + "|--:" * len(shown) + "|"
    for group in dict.fromkeys(result["group"] for result in results):
        members = [result for result in results if result["group"] == group]
        for result in members:
            cells = [(column(result), style) for column, style in shown.values()]
            texts = ["" if value is None else format(value, style) for value, style in cells]
            yield f"| {result['name']} | " + " | ".join(texts) + " |"
        ratios = [
            list(filter(None, map(c[0], members))) * t.startswith("÷") for t, c in shown.items()
        ]
        means = [f"**{geometric_mean(values):.2f}**" if values else "" for values in ratios]
        yield f"| **{group}** | " + " | ".join(means) + " |"


def _over(above: Column, below: Column) -> Column:
    return lambda result: a / b if (a := above(result)) and (b := below(result)) else None


def _milliseconds(threads: str, *engines: str) -> Column:
    def fastest(result: Result) -> float | None:
        runs = result["runs"][threads]
        return min((runs[name]["seconds"] * 1e3 for name in engines if name in runs), default=None)

    return fastest


def latency_table(results: list[Result], threads: str, peak: float) -> str:
    ours = _milliseconds(threads, "tvm_ext")

    def share(result: Result) -> float | None:
        work = result["compiled"]["tvm_ext"]["multiply_adds"] * 1e3 / peak / int(threads)
        return None if result["group"] in (INT8, QUANTIZED) else _over(lambda _: work, ours)(result)

    def loss(engine: str) -> Column:
        return lambda result: result["runs"][threads].get(engine, {}).get("loss")

    def size(result: Result) -> float | None:
        return result["compiled"]["tvm_ext"]["size_ratio"] if result["group"] == QUANTIZED else None

    columns = {
        "Stock": (_milliseconds(threads, "stock"), ".3g"),
        "ONNX Runtime or LiteRT": (_milliseconds(threads, "onnxruntime", "litert"), ".3g"),
        "OpenVINO": (_milliseconds(threads, "openvino"), ".3g"),
        "tvm_ext": (ours, ".3g"),
        "÷ fastest peer": (_over(ours, _milliseconds(threads, *PEERS)), ".2f"),
        "÷ stock": (_over(ours, _milliseconds(threads, "stock")), ".2f"),
        "÷ sharing off": (_over(ours, _milliseconds(threads, "unshared")), ".2f"),
        "÷ dnnl over ONNX Runtime": (
            _over(_milliseconds(threads, "dnnl"), _milliseconds(threads, "onnxruntime")),
            ".2f",
        ),
        "Of peak": (share, ".0%"),
        "Error": (lambda result: result["runs"][threads]["tvm_ext"]["error"], ".1g"),
        "÷ ONNX Runtime's loss": (_over(loss("tvm_ext"), loss("onnxruntime")), ".2f"),
        "÷ file": (size, ".2f"),
    }
    return "\n".join(_table(results, columns))


def cost_table(results: list[Result]) -> str:
    def fact(engine: str, *keys: str, unit: float = 1) -> Column:
        def total(result: Result) -> float | None:
            facts = result["compiled"].get(engine)
            return sum(facts[key] for key in keys) / unit if facts else None

        return total

    def compared(name: str, key: str, unit_name: str, unit: float = 1) -> dict:
        stock, ours = fact("stock", key, unit=unit), fact("tvm_ext", key, unit=unit)
        return {
            f"Stock's {name}, {unit_name}": (stock, ".3g"),
            f"Our {name}, {unit_name}": (ours, ".3g"),
            f"÷ stock's {name}": (_over(ours, stock), ".2f"),
        }

    both = (fact(engine, "seconds", "export_seconds") for engine in ("tvm_ext", "stock"))
    columns = {
        **compared("build", "seconds", "s"),
        **compared("export", "export_seconds", "s"),
        "÷ stock's build and export": (_over(*both), ".2f"),
        **compared("heap", "heap_bytes", "MiB", 2**20),
    }
    return "\n".join(_table(results, columns))


def save_chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.32 * len(results)), layout="constrained")
    axes, counts = figure.subplots(), list(results[0]["runs"])
    for number, threads in enumerate(counts):
        ratio = _over(_milliseconds(threads, "tvm_ext"), _milliseconds(threads, *PEERS))
        rows = [row + (number + 0.5) * 0.8 / len(counts) - 0.4 for row in range(len(results))]
        label = f"{threads} thread" + "s" * (threads != "1")
        bars = axes.barh(rows, [ratio(r) or 0 for r in results], 0.8 / len(counts), label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), [result["name"] for result in results])
    axes.set_xlabel("latency over the fastest peer's (lower is better)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=len(counts), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
