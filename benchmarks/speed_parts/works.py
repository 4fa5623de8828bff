"""What is measured, as plain data that both sides read."""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import Any

from paddle_rl import load_config, tasks

Work = dict[str, Any]

TITLES = {
    "A": "A. GRPO, 4 prompts × 8 × 128 tokens",
    "B": "B. GRPO, 1 long prompt × 8 × 64 tokens",
    "C": "C. A with LoRA",
    "D": "D. Rollout alone, uneven lengths",
    "E": "E. A mixture with LoRA, 2 prompts × 8 × 64 tokens",
    "F": "F. E with LoRA on attention alone",
    "G": "G. DPO, 4 pairs behind five-shot prompts",
    "H": "H. GRPO, a long system prompt behind 6 prompts × 4 × 24 tokens",
    "ppo": "A with PPO",
    "accuracy": "Quickstart, to a fixed accuracy",
    "quickstart": "The quickstart, from start to exit",
    "host": "An accelerator's host in one decoding step",
}
OF_PROCESSES = ("quickstart", "host")  # the others are timed step by step
# What a side cannot run.
LACKING = {"ours": (), "release": ("E", "F", "G"), "peer": ("ppo", "quickstart", "host")}
QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.yaml"
SHOTS = slice(3, 8)  # five worked examples that make a prompt of about 1,000 tokens


def describe(name: str, args: argparse.Namespace) -> Work:
    with args.gsm8k.open(encoding="utf-8") as lines:
        problems = [json.loads(line) for line in islice(lines, 16)]
    questions = [_row(problem["question"]) for problem in problems]
    shots = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in problems[SHOTS])
    work: Work = {
        "kind": "train",
        "model": args.model,
        "steps": args.steps,
        "algorithm": "grpo",
        "estimator": None,
        "rows": questions[:4],
        "prompts": 4,
        "samples": 8,
        "new_tokens": 128,
        "fixed_length": True,
        "reward": "varied",
        "kl_coef": 0.04,
        "lr": 1e-6,
        "lora_rank": None,
        "lora_modules": "all-linear",
        "lora_experts": False,
        "micro_batch_tokens": 1600,  # one group at a time
        "peer_micro_batches": [1, 2, 4, 8],
    }
    if name == "B":
        prompt = _row(f"{shots}Question: {problems[0]['question']}\nAnswer:")
        work.update(rows=[prompt], prompts=1, new_tokens=64, peer_micro_batches=[1, 2])
    elif name == "C":
        work.update(lora_rank=16)
    elif name == "D":
        work.update(kind="generate", rows=questions, at_once=32, new_tokens=96, stop_one_in=29)
    elif name in ("E", "F"):
        work.update(model=args.mixture, prompts=2, rows=questions[:2], new_tokens=64, micro_batch_tokens=800)
        # Spelled out, because PEFT's all-linear passes over Granite's experts.
        work.update(lora_rank=16, lora_modules=["q_proj", "k_proj", "v_proj", "o_proj"], lora_experts=name == "E")
        work.update(peer_micro_batches=[2, 4, 8])
    elif name == "G":
        work.update(kind="dpo", rows=_pairs(args.solutions, shots, 4), samples=1, new_tokens=400)
        work.update(peer_micro_batches=[1, 2])  # a pair is two sequences
    elif name == "H":
        rows = [_row(problem["question"], system=shots) for problem in problems[8:14]]
        work.update(rows=rows, prompts=6, samples=4, new_tokens=24, micro_batch_tokens=4096, peer_micro_batches=[1, 2])
    elif name == "ppo":
        work.update(algorithm="ppo")
    elif name == "accuracy":
        work.update(_quickstart(), goal=args.accuracy)
    if args.toy:
        work.update(rows=work["rows"][:2], prompts=1, samples=2, new_tokens=4, peer_micro_batches=[1, 2])
        if name == "accuracy":
            work.update(eval_rows=work["eval_rows"][:2], steps=work["eval_every"])
    return work


def _pairs(solutions: Path, shots: str, count: int) -> list[dict[str, Any]]:
    """A right and a wrong solution to each of the first questions that have both."""
    rows = []
    for line in solutions.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        attempts = {one["is_correct"]: one["solution"] for one in row.values() if isinstance(one, dict)}
        if len(attempts) == 2:
            sides = {"chosen": attempts[True], "rejected": attempts[False]}
            replies = {side: [{"role": "assistant", "content": text}] for side, text in sides.items()}
            rows.append({"prompt": _row(f"{shots}Question: {row['question']}\nAnswer:")["prompt"], **replies})
    return rows[:count]


def _quickstart() -> Work:
    config = load_config(QUICKSTART, [])

    def rows(split: Any, count: int) -> list[dict[str, Any]]:
        problems = tasks.generate("word_problems", split, count, config.seed)
        template, system = config.data.prompt_template or "{prompt}", config.data.system_prompt
        return [{**one, **_row(template.format(**one), one["label"], system)} for one in problems]

    steps = config.train.steps or 24
    return {
        "steps": steps,
        "rows": rows("train", steps * config.rollout.prompts_per_step),
        "eval_rows": rows("eval", 100),
        "eval_every": 4,
        "prompts": config.rollout.prompts_per_step,
        "samples": config.rollout.samples_per_prompt,
        "new_tokens": config.rollout.max_new_tokens,
        "fixed_length": False,
        "reward": "quickstart",
        "estimator": "group_mean",
        "kl_coef": config.algorithm.kl_coef,
        "lr": config.optimizer.lr,
        "micro_batch_tokens": config.train.micro_batch_tokens,
        "peer_micro_batches": [8, 16],
    }


def _row(text: str, label: str = "", system: str | None = None) -> dict[str, Any]:
    opening = [{"role": "system", "content": system}] if system else []
    return {"prompt": [*opening, {"role": "user", "content": text}], "label": label}
