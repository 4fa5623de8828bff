"""Checks and times the graphs of decoding steps."""

import time
from statistics import median

import numpy as np

from paddle_rl.engine import Engine, Request
from paddle_rl.engine.stopping import Detokenizer
from paddle_rl.models.decoder import Decoder
from paddle_rl.records import Sampling
from paddle_rl.selftest.check import CheckFailed, CheckSkipped

SEQUENCES, NEW_TOKENS = 48, 24


def check_graphs(model: Decoder, tokenizer: Detokenizer) -> str:
    """The engine itself compares each graph with the plain step. Sequences end in turn, so there are several."""
    engine = Engine(model, tokenizer, SEQUENCES)
    with_graphs = _median_step(engine)
    if engine.graphs.fault:
        raise CheckFailed(f"the graph of a decoding step {engine.graphs.fault}")
    if not engine.graphs.replays:
        raise CheckSkipped("they need a dense model with fused attention in 16 bits, and PADDLE_RL_GRAPHS unset")
    engine.graphs.is_wanted = False
    plain = _median_step(engine)
    return f"replays equal the plain step, and take {with_graphs * 1e3:.2f} ms in place of {plain * 1e3:.2f}"


def _median_step(engine: Engine) -> float:
    vocabulary, seconds = engine.model.architecture.vocab_size, []
    for number in range(SEQUENCES):
        tokens = NEW_TOKENS // 2 + number * NEW_TOKENS // 2 // SEQUENCES
        sampling = Sampling(max_new_tokens=tokens, min_new_tokens=tokens)
        engine.add(Request(np.arange(number, number + 50) % vocabulary, sampling, (number,), is_last=True))
    try:
        while not engine.idle:
            start = time.perf_counter()
            engine.step()
            seconds.append(time.perf_counter() - start)
    finally:
        engine.release()
    return median(seconds)
