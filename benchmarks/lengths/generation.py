"""Greedy decoding, written once for any engine that maps arrays by name to arrays by name."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]
Engine = Callable[[Arrays], Arrays]
WHISPER_PROMPT = (50258, 50259, 50359, 50363)  # transcribe English, without timestamps


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of each step, with the loop around it


def states(outputs: Iterable[str]) -> dict[str, str]:
    """The input that each cache goes back into."""
    caches = (name for name in outputs if name.startswith("present"))
    return {name: name.replace("present", "past_key_values") for name in caches}


def _generate(
    run: Engine, past: Arrays, prompt: Sequence[int], count: int, others: Callable[..., Arrays]
) -> Generated:
    """Caches that the engine returns are fed back; those that it keeps are given only at first."""
    done, new, seen = Generated(), list(prompt), 0
    for _ in range(count):
        start = time.perf_counter()
        outputs = run({"input_ids": np.array([new]), **others(seen, len(new)), **past})
        # With a past, Whisper leaves the encoder's caches empty.
        fed = states(outputs).items()
        past = {to: outputs[name] if outputs[name].size else past[to] for name, to in fed}
        seen, new = seen + len(new), [int(outputs["logits"][0, -1].argmax())]
        done.tokens += new
        done.seconds.append(time.perf_counter() - start)
    return done


def whisper(run: Engine, caches: Iterable[str], audio: np.ndarray, count: int) -> Generated:
    def others(seen: int, _: int) -> Arrays:
        return {"encoder_hidden_states": audio, "use_cache_branch": np.array([seen > 0])}

    empty = dict.fromkeys(caches, np.zeros((1, 6, 0, 64), "float32"))
    return _generate(run, empty, WHISPER_PROMPT, count, others)


def smollm2(run: Engine, caches: Iterable[str], prompt: Sequence[int], count: int) -> Generated:
    def others(seen: int, new: int) -> Arrays:
        mask = np.ones((1, seen + new), "int64")
        return {"attention_mask": mask, "position_ids": np.arange(seen, seen + new)[None]}

    empty = dict.fromkeys(caches, np.zeros((1, 3, 0, 64), "float32"))
    return _generate(run, empty, prompt, count, others)
