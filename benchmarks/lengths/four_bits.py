"""python -m benchmarks.lengths.four_bits: SmolLM2-135M in 4 bits, for docs/int8.md.

One thread. llama.cpp is timed if `llama-bench` is on the path, which needs the `gguf` package too.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.lengths import generation, models
from benchmarks.lengths.run import peer, row
from benchmarks.models.quantize import four_bits
from tvm_ext.runtime import Session

_PROMPT, _FURTHER = 128, 16  # tokens
_GGUF_NAMES = {
    **{f"self_attn/{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    "self_attn/o_proj": "attn_output",
    **{f"mlp/{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def write_gguf(source: Path, path: Path) -> None:
    """Every matrix at Q4_0. It has no tokenizer and its heads are in ONNX's order: only time it."""
    import gguf

    graph, config = onnx.load(source).graph, models.published(models.SMOLLM2, "config.json")
    sizes, writer = json.loads(config.read_text()), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(sizes["max_position_embeddings"])
    writer.add_embedding_length(sizes["hidden_size"])
    writer.add_block_count(sizes["num_hidden_layers"])
    writer.add_feed_forward_length(sizes["intermediate_size"])
    writer.add_head_count(sizes["num_attention_heads"])
    writer.add_head_count_kv(sizes["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(sizes["rms_norm_eps"])
    writer.add_vocab_size(sizes["vocab_size"])
    writer.add_tokenizer_model("none")
    weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph.initializer}
    tensors = {
        "token_embd": weights["model.embed_tokens.weight"],
        "output_norm": weights["model.norm.weight"],
    }
    for node in graph.node:
        found = re.fullmatch(r"/model/layers\.(\d+)/(.+)/\w+", node.name)
        if found and found[2] in _GGUF_NAMES:
            for name in weights.keys() & node.input:
                tensors[f"blk.{found[1]}.{_GGUF_NAMES[found[2]]}"] = weights[name].T
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if tensor.ndim == 2 else "F32"]
        stored = gguf.quantize(np.ascontiguousarray(tensor), kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_rates(path: Path) -> list[float]:
    """Tokens a second: of the prompt, and of those after it."""

    def rate(*options: object) -> float:
        command = ["llama-bench", "-m", path, "-t", 1, "-r", 1, "-o", "json", *options]
        output = subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL)
        return json.loads(output)[0]["avg_ts"]

    return [rate("-p", _PROMPT, "-n", 0), rate("-p", 0, "-n", _FURTHER, "-d", _PROMPT)]


def measure(folder: Path, rounds: int) -> None:
    original = models.exported_smollm2()
    if not (model := original.with_name("smollm2_q4.onnx")).exists():
        four_bits(original, model, ("MatMul", "Gather"))
    bounds = {"batch_size": 1, "sequence_length": 512, "past_sequence_length": 1536}
    built = models.build(model, folder / "smollm2_q4.so", *models.up_to(bounds))
    states = generation.states(Session(built.library, 1).outputs)
    engines = {"ONNX Runtime": peer(model), "tvm_ext": Session(built.library, 1, state=states).run}
    prompt = np.random.default_rng(0).integers(100, 40000, _PROMPT).tolist()

    def rates(run: generation.Engine) -> list[float]:
        first, *further = generation.smollm2(run, states.values(), prompt, 1 + _FURTHER).seconds
        return [_PROMPT / first, _FURTHER / sum(further)]

    jobs = {name: partial(rates, run) for name, run in engines.items()}
    if shutil.which("llama-bench"):
        if not (converted := folder / "smollm2_q4.gguf").exists():
            write_gguf(original, converted)
        jobs["llama.cpp, Q4_0"] = partial(llama_rates, converted)
    medians = np.median([[job() for job in jobs.values()] for _ in range(rounds)], axis=0)
    row("Tokens a second", f"In a prompt of {_PROMPT}", "After it")
    for name, (first, further) in zip(jobs, medians, strict=True):
        row(name, round(first), round(further))

    def logits(run: generation.Engine) -> np.ndarray:
        seen: list[np.ndarray] = []

        def noting(inputs: generation.Arrays) -> generation.Arrays:
            outputs = run(inputs)
            seen.append(outputs["logits"].copy())
            return outputs

        generation.smollm2(noting, states.values(), prompt, 1)
        return seen[0]

    real = logits(peer(original))
    theirs, ours = (np.abs(logits(run) - real).mean() for run in engines.values())
    print(f"The logits are {ours / theirs:.2f} times as far from the float model's as the peer's.")
    print(f"The library is {built.size_ratio:.2f} times the file.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder whose library is reused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(options.keep or Path(folder), options.rounds)


if __name__ == "__main__":
    main()
