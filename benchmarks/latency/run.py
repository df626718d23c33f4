"""tvm_ext against stock TVM, ONNX Runtime or LiteRT, and OpenVINO, in one interleaved run."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.latency import peak, tables
from benchmarks.latency.measure import measure
from benchmarks.memory.heap import heap_bytes
from benchmarks.models.catalogue import INT8, MODELS, QUANTIZED, Model, obtain
from tvm_ext.kernels import Cpu
from tvm_ext.support.target import resolve_target

ERROR_BOUND = 1e-3  # for floats; int8 has to be exact
LOSS_BOUND = 1.1  # of a quantized ONNX model, over ONNX Runtime's


def compiled(model: Model, engine: str, folder: Path, target: str | None) -> dict:
    command = [
        sys.executable,
        "-m",
        "benchmarks.latency.compilers",
        model.name,
        engine,
        str(folder),
    ]
    subprocess.check_call(command + ([target] if target else []))
    stem = folder / f"{model.name}.{engine}"
    return json.loads(Path(f"{stem}.json").read_text()) | {
        "heap_bytes": heap_bytes(Path(f"{stem}.so"))
    }


def benchmark(model: Model, options: argparse.Namespace) -> dict:
    print(f"{model.name}...", file=sys.stderr, flush=True)
    others = [e for e in options.against if e != "dnnl" or model.name in options.dnnl_models]
    # TVM's importer lacks some of ONNX Runtime's quantized operators.
    engines = ["tvm_ext", *(e for e in others if e != "stock" or model.group != QUANTIZED)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        facts = {engine: compiled(model, engine, folder, options.target) for engine in engines}
        runs = {
            str(threads): measure(model, engines, folder, threads=threads, rounds=options.rounds)
            for threads in options.threads
        }
    return {"name": model.name, "group": model.group, "compiled": facts, "runs": runs}


def is_right(run: dict, engine: str, group: str) -> bool:
    if "loss" in run[engine]:  # one level that rounds the other way changes all later layers
        return run[engine]["loss"] <= LOSS_BOUND * run["onnxruntime"]["loss"]
    return run[engine]["error"] <= (0 if group == INT8 else ERROR_BOUND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument(
        "--against",
        nargs="*",
        choices=("stock", "unshared", "dnnl"),
        default=["stock"],
        help="other builds to time: stock TVM, ours without memory sharing, ours through oneDNN",
    )
    parser.add_argument(
        "--dnnl-models", nargs="+", default=["resnet50", "mobilenet_v2"], metavar="NAME"
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--target", help="the default is this machine's CPU")
    parser.add_argument("--json", type=Path, help="save all measurements")
    parser.add_argument("--chart", type=Path, help="save the ratios as .svg or .png")
    options = parser.parse_args()

    results = [benchmark(model, options) for model in obtain([MODELS[n] for n in options.models])]
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    target = resolve_target(options.target)
    cpu = Cpu.of(target) or sys.exit(f"tvm_ext has no kernels for {target}")
    rate = peak.multiply_adds_per_second(target, cpu)
    bandwidth = peak.bytes_per_second(target, cpu)
    print(f"{target}, one core: {2 * rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s.")
    for threads in options.threads:
        print(f"\nMedian ms on {threads} thread(s):\n")
        print(tables.latency_table(results, str(threads), rate))
    print(f"\n{tables.cost_table(results)}")
    if options.chart:
        tables.save_chart(results, options.chart)
    wrong = {
        f"{result['name']} ({engine})"
        for result in results
        for run in result["runs"].values()
        for engine in set(result["compiled"]) - {"stock"}
        if not is_right(run, engine, result["group"])
    }
    if wrong:
        sys.exit(f"wrong values: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
