"""python -m benchmarks.lengths.run [minilm] [whisper] [smollm2]: tables for docs/lengths.md.

One thread. The engines take turns in one process, and a figure is the median over the rounds.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.lengths import bandwidth, generation, models
from benchmarks.lengths.generation import Engine, Generated
from tvm_ext.runtime import Session

_SHAPES = [(1, n) for n in (3, 8, 13, 19, 33, 64, 128, 257, 500)]
_SHAPES += [(2, 45), (4, 100), (8, 3), (8, 64)]
_PEER = "ONNX Runtime"


def peer(path: Path) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def median_seconds(jobs: list[Callable[[], object]], rounds: int) -> list[float]:
    def turn(job: Callable[[], object]) -> float:
        times: list[float] = []
        while sum(times) < 0.05:
            start = time.perf_counter()
            job()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    turns = [[turn(job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*turns, strict=True)]


def row(*cells: Any) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


def sizes(built: models.Built) -> None:
    peak = (
        f"; compiling peaked at {built.peak_ratio:.2f} times the file" if built.peak_ratio else ""
    )
    print(f"The library is {built.size_ratio:.2f} times the file{peak}.\n")


def minilm(folder: Path, rounds: int) -> None:
    model = models.published(models.MINILM, "onnx/model.onnx")
    bounds = models.up_to({"batch_size": 8, "sequence_length": 512})
    built = models.build(model, folder / "minilm.so", *bounds)
    fixed = models.build(model, folder / "minilm_128.so", "--shape=input_ids=1,128")
    engines: list[Engine] = [peer(model), Session(built.library, 1).run]
    ratios, rng = [], np.random.default_rng(0)
    row("MiniLM: batch, tokens", f"{_PEER}, ms", "tvm_ext, ms", "Ratio", "Error")
    for shape in _SHAPES:
        ids = rng.integers(1000, 30000, shape)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        expected, actual = (engine(inputs)["last_hidden_state"] for engine in engines)
        error = float(abs(actual - expected).max() / abs(expected).max())
        assert error < 1e-3, f"the values differ at {shape}"
        others = [Session(fixed.library, 1).run] if shape == (1, 128) else []
        jobs: list = [partial(engine, inputs) for engine in (*engines, *others)]
        theirs, ours, *rest = median_seconds(jobs, rounds)
        row(shape, 1e3 * theirs, 1e3 * ours, ours / theirs, f"{error:.0e}")
        ratios.append(ours / theirs)
        for seconds in rest:
            row("the same, over its fixed-shape library", "", "", ours / seconds, "")
    row("geometric mean", "", "", statistics.geometric_mean(ratios), "")
    sizes(built)


def generate(
    model: Path, built: models.Built, loop: Callable[..., Generated], rounds: int
) -> dict[str, np.ndarray]:
    """For each engine, the median seconds of each step. All must give the same tokens."""
    plain = Session(built.library, 1)
    states = generation.states(plain.outputs)
    engines: Mapping[str, Engine] = {
        _PEER: peer(model),
        "the same loop": plain.run,
        "with state": Session(built.library, 1, state=states).run,
    }
    turns = [[loop(run, states.values()) for run in engines.values()] for _ in range(rounds + 1)]
    del turns[0]  # it pages the weights in
    assert all(done.tokens == turns[0][0].tokens for turn in turns for done in turn)
    seconds = np.median([[done.seconds for done in turn] for turn in turns], axis=0)
    return dict(zip(engines, seconds, strict=True))


def whisper(folder: Path, rounds: int) -> None:
    model = models.published(models.WHISPER, "onnx/decoder_model_merged.onnx")
    bounds = {"batch_size": 1, "decoder_sequence_length": 448, "past_decoder_sequence_length": 448}
    bounds |= {"encoder_sequence_length / 2": 1500, "encoder_sequence_length_out": 1500}
    built = models.build(model, folder / "whisper.so", *models.up_to(bounds))
    noise = np.random.default_rng(0).normal(size=(1, 80, 3000)).astype("float32")
    encoder = peer(models.published(models.WHISPER, "onnx/encoder_model.onnx"))
    audio = encoder({"input_features": noise})["last_hidden_state"]
    steps = generate(model, built, partial(generation.whisper, audio=audio, count=48), rounds)
    row("Whisper's decoder", "48 tokens, ms", "Ratio", "The first", "Each further one")
    for name, seconds in steps.items():
        total, further = seconds.sum(), np.median(seconds[1:])
        row(name, 1e3 * total, total / steps[_PEER].sum(), 1e3 * seconds[0], 1e3 * further)
    sizes(built)


def smollm2(folder: Path, rounds: int) -> None:
    model = models.exported_smollm2()
    bounds = {"batch_size": 1, "sequence_length": 512, "past_sequence_length": 1536}
    built = models.build(model, folder / "smollm2.so", *models.up_to(bounds))
    prompt = np.random.default_rng(0).integers(100, 40000, 128).tolist()
    steps = generate(model, built, partial(generation.smollm2, prompt=prompt, count=17), rounds)
    size_bytes = built.library.stat().st_size
    speed = bandwidth.bytes_per_second(size_bytes)
    row("SmolLM2-135M", "128-token prompt, ms", "Ratio", "A token, ms", "Ratio", "Of bandwidth")
    times = {name: np.array([each[0], np.median(each[1:])]) for name, each in steps.items()}
    for name, (prompt_seconds, step) in times.items():
        ratios = times[name] / times[_PEER]
        read = model.stat().st_size if name == _PEER else size_bytes
        share = f"{read / step / speed:.0%}"
        row(name, 1e3 * prompt_seconds, ratios[0], 1e3 * step, ratios[1], share)
    print(f"One thread reads memory at {speed / 1e9:.1f} GB/s.")
    sizes(built)


def main() -> None:
    tables = {table.__name__: table for table in (minilm, whisper, smollm2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(tables))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder whose libraries are reused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            tables[name](options.keep or Path(folder), options.rounds)


if __name__ == "__main__":
    main()
