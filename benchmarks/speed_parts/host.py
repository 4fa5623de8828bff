"""What a decoding step asks of an accelerator's host, as a line of JSON. It runs inside the checkout that it measures.

The model has Qwen2.5-1.5B's layers, heads and noise, but is so narrow that a CPU can run the CUDA path, in float32.
The fused operators are stubbed, and so is whatever reads the KV cache.
"""

import json
import sys
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from types import BuiltinFunctionType, MethodDescriptorType, SimpleNamespace
from typing import Any

import paddle_rl  # isort: skip  # before Paddle, whose math library it configures
import numpy as np
import paddle

import paddle_rl.tensors
from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.models.loading import load_decoder
from tests.support.tiny import write_tiny_model

SEQUENCES, GROUP, CONTEXT = 256, 8, 300
SHAPE = {"num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2}
NARROW = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "vocab_size": 384, "scale": 0.02}
NOISE_WIDTH = 256 + 594  # for Qwen's 151,936 tokens. A CPU would spend its time on allocating so many logits
TOKENIZER = SimpleNamespace(stop_token_ids=frozenset({999}), decode=lambda *_, **__: "")
WAITS = ("_initialise", "numpy", "item", "tolist")  # uploads and downloads


class Meter:
    """Times the calls into Paddle's C++, so that the rest of a step is the host's own work."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.steps: list[dict[str, float]] = []
        self._inside, self._depth, self._started = 0.0, 0, 0.0
        for holder in paddle._C_ops, paddle, paddle.nn.functional, paddle.Tensor:
            for name in dir(holder):
                if isinstance(getattr(holder, name, None), BuiltinFunctionType | MethodDescriptorType):
                    is_paddles = holder is not paddle.Tensor or not hasattr(object, name)
                    if is_paddles:
                        self.time(holder, name, getattr(holder, name))
        self.time(paddle_rl.tensors, "_initialise", paddle_rl.tensors._initialise)
        paddle.set_flags({"FLAGS_low_precision_op_list": 1})  # Paddle's own count of its operators, views included

    def time(self, holder: Any, name: str, function: Callable[..., Any]) -> None:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            self.calls[name] += 1
            self._depth += 1
            result = function(*arguments, **options)
            self._depth -= 1
            if not self._depth:
                self._inside += time.perf_counter() - start
            return result

        setattr(holder, name, timed)

    def stub(self, name: str, stub: Callable[..., Any]) -> None:
        self.time(paddle._C_ops, name, lambda *arguments: self.counted(stub(*arguments)))

    def counted(self, result: Any) -> Any:
        """For the result of a stub, which Paddle's count does not see."""
        self.calls["stub"] += 1
        return result

    def end_step(self, tokens: int) -> None:
        if tokens == 0:
            return
        seconds = time.perf_counter() - self._started - self._inside
        counts = paddle.base.core.get_low_precision_op_list().values()
        operators = sum(int(count) for by_dtype in counts for count in by_dtype.split(",")) + self.calls["stub"]
        self.steps.append(
            {"operators": operators, "waits": sum(self.calls[name] for name in WAITS), "seconds": seconds}
        )
        paddle.base.core.clear_low_precision_op_list()
        self.calls.clear()
        self._inside, self._started = 0.0, time.perf_counter()


def at_full_width(make_noise: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *arguments: make_noise(*arguments[:-1], NOISE_WIDTH)[:, : arguments[-1]]


def prompts() -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(20, 250, (SEQUENCES // GROUP, CONTEXT)))


def stub_shared_operators(meter: Meter) -> None:
    meter.stub("fused_rms_norm_ext", lambda x, *_: (x, None))
    meter.stub("fused_rotary_position_embedding", lambda q, k, *_: (q, k, None))


def run_ours(folder: Path, meter: Meter, config: RolloutConfig) -> float:
    """Returns the seconds that another thread spends on a step."""
    from paddle_rl.agents import SingleReply
    from paddle_rl.device import current_device
    from paddle_rl.engine import noise
    from paddle_rl.kernels import accelerator, selection
    from paddle_rl.records import Prompt
    from paddle_rl.rollout.generator import GroupRequest, LocalGenerator, sampling_of

    model, gather = load_decoder(folder), paddle._C_ops.gather
    stub_shared_operators(meter)
    meter.stub("flash_attn_unpadded", lambda q, *_: (q,))
    meter.time(paddle._C_ops, "gather", lambda x, *rest: meter.counted(x) if x.ndim == 3 else gather(x, *rest))
    fused = accelerator.fused_kernels("bfloat16")
    del fused["prefill_attention"]
    selection._in_use[True, paddle.float32] = guarded = selection.GuardedKernels(fused, "float32", by_shape=False)
    guarded._passed = {(name, None): kernel for name, kernel in fused.items()}
    accelerator.layers.require_operator = lambda name: None
    current_device().is_accelerator = True
    noise._noise_of = at_full_width(noise._noise_of)
    generator = LocalGenerator(model, TOKENIZER, config)
    requests = [GroupRequest(Prompt(ids), group, range(GROUP), (0,)) for group, ids in enumerate(prompts())]
    generator.play(SingleReply(), requests, sampling_of(config), on_tokens=meter.end_step)
    arguments = np.arange(SEQUENCES, dtype=np.uint64), np.arange(SEQUENCES), NOISE_WIDTH
    return median(timeit.repeat(lambda: noise.race_noise(*arguments), number=1, repeat=15))


def run_release(folder: Path, meter: Meter, config: RolloutConfig) -> float:
    from paddle_rl.batch.records import Prompt

    from paddle_rl.kernels import cache, gpu, selection
    from paddle_rl.rollout import Engine, Request, sampling

    model, attended = load_decoder(folder), paddle.zeros([SEQUENCES, SHAPE["num_attention_heads"] * NARROW["head_dim"]])
    stub_shared_operators(meter)
    meter.stub("block_multihead_attention_", lambda *_: (attended,))
    sampling.race_noise = at_full_width(sampling.race_noise)
    fused = gpu.fused_kernels("bfloat16")
    del fused["prefill_attention"]  # which reads flags that only a CUDA build has
    selection._in_use[True, paddle.float32] = selection.Guarded(fused, "float32")
    cache.CacheShape.for_device = lambda *shape: cache.CacheShape(*shape, block_size=64)
    requests = [Request(Prompt(ids), group, range(GROUP), (0,)) for group, ids in enumerate(prompts())]
    Engine(model, TOKENIZER).generate(requests, config, on_tokens=meter.end_step)
    return 0.0


def main() -> None:
    side, steps = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        model, meter = write_tiny_model(Path(folder), **SHAPE, **NARROW), Meter()
        config = RolloutConfig(max_new_tokens=steps + 2, max_sequences=SEQUENCES)
        on_thread = (run_release if side == "release" else run_ours)(model, meter, config)
    decoding = meter.steps[2:]  # after the prompts, and the step that sets decoding up
    print(json.dumps({**{key: median(step[key] for step in decoding) for key in decoding[0]}, "on_thread": on_thread}))


if __name__ == "__main__":
    main()
