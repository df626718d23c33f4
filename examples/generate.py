"""Generate text from a decoder that Optimum exported, with its caches kept in the session.

    optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smol
    tvm-ext compile smol/model.onnx -o smol.so --standalone \\
        --up-to batch_size=1 --up-to sequence_length=512 --up-to past_sequence_length=1536
    python examples/generate.py smol.so smol/tokenizer.json "Why is the sky blue?"

It needs NumPy, and tokenizers 1.0 or later.
"""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

from tvm_ext.runtime import Session

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def generate(library: str, prompt: list[int]) -> Iterator[int]:
    """The likeliest token, again and again, until the caches are full."""
    with Session(library) as plain:
        caches = [name for name in plain.outputs if name.startswith("present")]
    state = {name: name.replace("present", "past_key_values") for name in caches}
    session = Session(library, state=state)
    port = session.inputs[state[caches[0]]]
    _, heads, room, depth = port.bounds
    # Giving a cache starts over. Leaving it out goes on from what the last run left.
    past = dict.fromkeys(state.values(), np.zeros((1, heads, 0, depth), port.dtype))
    new, seen = prompt, 0
    while seen <= room:
        total = seen + len(new)
        inputs = {
            "input_ids": [new],
            "attention_mask": [[1] * total],
            "position_ids": [list(range(seen, total))],
        }
        token = int(session.run({**inputs, **past})["logits"][0, -1].argmax())
        yield token
        new, seen, past = [token], total, {}


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question.")
    parser.add_argument("library")
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(options.tokenizer).compile()
    text = tokenizer.decode_stream()  # a token may be half a character
    tokens = generate(options.library, tokenizer.encode(CHAT.format(options.question)).ids)
    for token in itertools.islice(tokens, options.tokens):
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        print(text.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
