"""Paddle RL's side, through the public trainer."""

import json
import time
import timeit
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddle_rl  # isort: skip  # before Paddle, whose math library it configures
import paddle

from paddle_rl import kernels
from paddle_rl.agents import SingleReply
from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.hub import resolve_model
from paddle_rl.models.loading import load_decoder
from paddle_rl.records import Prompt
from paddle_rl.rollout.generator import GroupRequest, LocalGenerator, sampling_of
from paddle_rl.text.tokenizer import Tokenizer
from speed_parts import shared

Work = dict[str, Any]


def matrix_peak() -> float:
    """The best rate of a large float32 product, in operations a second."""
    square = paddle.rand([3072, 3072])
    return 2 * 3072**3 / min(timeit.repeat(lambda: float(paddle.matmul(square, square)[0, 0]), number=1, repeat=5))


def pass_operations(folder: Path, rows: int, predicted: int) -> int:
    """In the weight products of one forward pass. Attention and adapters are not counted."""
    model = json.loads((folder / "config.json").read_text())
    hidden, heads = model["hidden_size"], model["num_attention_heads"]
    attention = 2 * (heads + model["num_key_value_heads"]) * (model.get("head_dim") or hidden // heads)
    mlp = 3 * model["intermediate_size"] * model.get("num_experts_per_tok", 1)
    body = model["num_hidden_layers"] * hidden * (attention + mlp)
    return 2 * (rows * body + predicted * hidden * model["vocab_size"])


def settings(work: Work) -> dict[str, Any]:
    lora = {"rank": work["lora_rank"], "alpha": 32, "target_modules": work["lora_modules"]}
    if work["lora_experts"]:
        lora["target_modules"] = [*work["lora_modules"], "gate_proj", "up_proj", "down_proj"]
    config = {
        "output_dir": work["output_dir"],
        "dtype": "float32",
        "algorithm": {"name": work["algorithm"], "kl_coef": work["kl_coef"]},
        "actor": {"path": work["model"], "lora": work["lora_rank"] and lora},
        "data": {"train": work["rows"], "max_prompt_tokens": 2048},
        "rewards": [{"type": "python", "function": getattr(shared, work["reward"]), "correct_at": 0.75}],
        "rollout": {
            "prompts_per_step": work["prompts"],
            "samples_per_prompt": work["samples"],
            "max_new_tokens": work["new_tokens"],
            "min_new_tokens": work["new_tokens"] if work["fixed_length"] else 0,
        },
        "optimizer": {"lr": work["lr"]},
        "train": {"steps": work["steps"] + 1, "micro_batch_tokens": work["micro_batch_tokens"], "save_every": 10**6},
    }
    if work["estimator"]:
        config["algorithm"]["estimator"] = work["estimator"]
    if "eval_rows" in work:
        config["data"]["eval"] = work["eval_rows"]
        config["train"]["eval_every"] = work["eval_every"]
    return config


def train(channel: shared.Channel, folder: Path, prompts: list[Prompt]) -> None:
    work = channel.work
    columns = zip(*(prompt.token_ids for prompt in prompts), strict=False)
    common = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))  # these are computed once
    prompt_rows = common + sum(len(prompt.token_ids) - common for prompt in prompts)
    # Rollout, reference, and the update's forward and backward passes; a critic adds its own four.
    passes = (4 if work["lora_rank"] else 5) + 4 * (work["algorithm"] == "ppo")

    def report(step: int, metrics: dict[str, float]) -> None:
        if step == 0:
            return
        phases = {key[5:]: value for key, value in metrics.items() if key.startswith("time/") and key != "time/step"}
        tokens = int(metrics["tokens/generated"])
        message = {"seconds": metrics["time/step"], "tokens": tokens, "phases": phases}
        if work["fixed_length"]:
            rows = prompt_rows + tokens - work["prompts"] * work["samples"]
            heads = pass_operations(folder, 0, tokens) * min(passes, 5)
            message["operations"] = pass_operations(folder, rows, 0) * passes + heads
        if "eval/accuracy" in metrics:
            message["accuracy"] = metrics["eval/accuracy"]
        channel.report(message)

    paddle_rl.Trainer(paddle_rl.load_config(settings(work), []), callbacks=[report]).train()


def prefer(channel: shared.Channel) -> None:
    work = channel.work

    def report(step: int, metrics: dict[str, float]) -> None:
        phases = {name: metrics[f"time/{name}"] for name in ("reference", "update")}
        figures = {"seconds": metrics["time/step"], "tokens": metrics["tokens/trained"], "loss": metrics["loss"]}
        channel.report({**figures, "phases": phases})

    config = {key: value for key, value in settings(work).items() if key not in ("algorithm", "rewards", "rollout")}
    config |= {"method": "dpo", "data": {"train": work["rows"]}}
    config["train"]["batch_size"] = work["prompts"]
    paddle_rl.Trainer(paddle_rl.load_config(config, []), callbacks=[report]).train()


def generate(channel: shared.Channel, folder: Path, prompts: list[Prompt], tokenizer: Tokenizer) -> None:
    work, model = channel.work, load_decoder(folder)
    stops = frozenset(shared.stop_tokens(model.architecture.vocab_size, work["stop_one_in"]))
    config = RolloutConfig(max_new_tokens=work["new_tokens"], max_sequences=work["at_once"])
    generator = LocalGenerator(model, SimpleNamespace(stop_token_ids=stops, decode=tokenizer.decode), config)
    for step in range(work["steps"]):
        requests = [
            GroupRequest(prompt, group, range(work["samples"]), (step,)) for group, prompt in enumerate(prompts)
        ]
        started = time.perf_counter()
        lengths = sorted(map(len, generator.play(SingleReply(), requests, sampling_of(config))))
        seconds = time.perf_counter() - started
        rows = sum(len(prompt.token_ids) for prompt in prompts) + sum(lengths) - len(lengths)
        channel.report(
            {
                "seconds": seconds,
                "tokens": sum(lengths),
                "phases": {"rollout": seconds},
                "lengths": [lengths[0], lengths[len(lengths) // 2], lengths[-1]],
                "operations": pass_operations(folder, rows, sum(lengths)),
            }
        )


def main() -> None:
    channel = shared.Channel()
    work = channel.work
    folder = resolve_model(work["model"], key="--model")
    tokenizer = Tokenizer.load(folder)
    texts = [tokenizer.render_chat(row["prompt"], add_generation_prompt=True) for row in work["rows"]]
    prompts = [Prompt(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    channel.report(
        {
            "software": f"Paddle {paddle.__version__} on {paddle.get_device()}, {kernels.prepare('float32')}",
            "matrix_peak": matrix_peak(),
            "longest_prompt": max(len(prompt.token_ids) for prompt in prompts),
            "micro_batch": f"{work['micro_batch_tokens']} tokens",
        }
    )
    if work["kind"] == "generate":
        generate(channel, folder, prompts, tokenizer)
    elif work["kind"] == "dpo":
        prefer(channel)
    else:
        train(channel, folder, prompts)


if __name__ == "__main__":
    main()
