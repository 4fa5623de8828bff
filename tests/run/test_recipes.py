"""Every file in configs/ runs, with only its models, data locations, servers' addresses, sizes and ranks replaced."""

import csv
import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from paddle_rl import load_config
from paddle_rl.config.files import read_settings
from paddle_rl.config.pipeline import Pipeline, merged
from paddle_rl.rewards.judge import SYNTHESIS_RUBRIC
from tests.rewards.servers import Server
from tests.support.answering import write_answering_model
from tests.support.runs import ROOT, free_port, read_metrics, read_rows, train, train_on_ranks
from tests.support.tiny_families import write_tiny_hybrid, write_tiny_mixture

RECIPES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
# The others only vary these, or need many ranks.
BY_DEFAULT = {
    *("quickstart", "r1_pipeline", "sparse_grpo_math", "curriculum_countdown", "curriculum_aqua", "ppo_synthesis"),
    *("rlhf_classic", "grpo_knights_knaves"),
}
DEGREES = ("tensor", "pipeline", "sharding", "rollout_tensor")
# These prefill <think>, and need some right answers.
AFTER_PREFILL = {"curriculum_aqua": "</think><answer>A</answer>", "curriculum_gsm8k": "</think><answer>7</answer>"}
OWN_MODELS = {
    "qwen3_30b_a3b": write_tiny_mixture,
    "ernie_21b_a3b_lora": write_tiny_mixture,
    "qwen3_5_9b": partial(write_tiny_hybrid, mixture=False),
}


def chat(number, reply):
    return [{"role": "user", "content": f"Q{number}"}, {"role": "assistant", "content": reply}]


# Row n of each data set, with the columns of the real one.
ROW_OF = {
    "openai/gsm8k": lambda n: {"question": f"Q{n}", "answer": f"So <<3+4=7>>7.\n#### {7 + n % 2}"},
    "meta-math/MetaMathQA": lambda n: {
        "type": "GSM_AnsAug",
        "query": f"Q{n}",
        "original_question": "Q",
        "response": "First $\\boxed{3}$, and then 4 more.\n#### 7\nThe answer is: 7",
    },
    "HuggingFaceH4/MATH-500": lambda n: {
        "problem": f"Q{n}",
        "solution": "\\boxed{7}",
        "answer": "7",
        "level": 1 + n % 5,
    },
    "DigitalLearningGmbH/MATH-lighteval": lambda n: {
        "problem": f"Q{n}",
        "level": f"Level {1 + n % 5}",
        "solution": "It is $\\boxed{7}$.",
        "type": "Algebra",
    },
    "deepmind/aqua_rat": lambda n: {
        "question": f"Q{n}",
        "options": ["A)7", "B)8"],
        "rationale": "So.",
        "correct": "AB"[n % 2],
    },
    "HuggingFaceH4/ultrafeedback_binarized": lambda n: {
        "prompt": f"Q{n}",
        "chosen": chat(n, "7"),
        "rejected": chat(n, "no"),
        "messages": chat(n, "7"),
    },
    "agentica-org/DeepCoder-Preview-Dataset": lambda n: {
        "problem": f"Q{n}",
        "solutions": ["```python\nprint(7)\n```"],
        "tests": json.dumps([{"type": "stdin_stdout", "input": "", "output": "7\n"}]),
    },
    # The tiny model cannot solve the real ones, and rejection sampling needs some right answers.
    "task:word_problems": lambda n: {"prompt": f"Q{n}", "label": "7", "level": 1, "response": "7"},
}


def write_papers(path):
    columns = ["sample_id", "research_problem"]
    columns += [f"paper_{number}_{part}" for number in range(1, 6) for part in ("title", "abstract")]
    columns += [f"gpt4_{kind}_synthesis" for kind in ("methodological", "thematic", "paperwise")]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *([f"{path.stem[-2:]}, {row}"] * len(columns) for row in range(2))])


def local(source, folder, first):
    """The same source, or sources, on this machine. Rows are numbered from `first`."""
    if isinstance(source, list):
        return [local(one, folder, first) for one in source]
    source = {"path": source} if isinstance(source, str) else source
    if "path" not in source:
        return {name: local(one, folder, first) for name, one in source.items()}
    name = source["path"]
    if name in ROW_OF:
        first = 0 if source.get("split", "").startswith("train") else first
        file = folder / f"{Path(name).name.replace(':', '-')}-{first}.jsonl"
        file.write_text("".join(json.dumps(ROW_OF[name](first + number)) + "\n" for number in range(8)))
        kept = {key: value for key, value in source.items() if key not in ("subset", "split", "revision", "count")}
        return {**kept, "path": str(file)}
    if name.endswith(".csv"):
        write_papers(folder / name)
        return {**source, "path": str(folder / name)}
    assert name.startswith(("task:", "stage:")), f"Add the columns of {name} to ROW_OF."
    return {**source, "count": 7} if name.startswith("task:") else source


def shrunk(settings, folder, model, urls):
    """Of a whole config, or of one stage."""
    settings = json.loads(json.dumps(settings))
    for role in "actor", "critic", "reference", "teacher":
        if not settings.get(role, {}).get("path", "stage:").startswith("stage:"):
            settings[role]["path"] = str(model)
    settings.get("tokenizer", {}).pop("template_arguments", None)  # which are for the real model's template
    data = settings.get("data", {})
    data |= {key: local(data[key], folder, first) for key, first in (("train", 0), ("eval", 100)) if key in data}
    for reward in settings.get("rewards", []):
        if "url" in reward:
            reward["url"] = urls(reward)
    limits = {
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 4, "partial_tokens": 2},
        "scoring": {"overlong_buffer": 2},
        "train": {"steps": 2, "batch_size": 2, "mini_batch_prompts": 2, "epochs_per_rollout": 2},
        "algorithm": {"resample_below": 3},
        "parallel": dict.fromkeys(DEGREES, 2) | {"expert": 2, "rollout_ranks": 1},
    }
    for section, largest in limits.items():
        own = settings.get(section) or {}
        own |= {key: min(own[key], limit) for key, limit in largest.items() if key in own}
    if "max_prompt_tokens" in data:
        data["max_prompt_tokens"] *= 4  # the tiny tokenizer has a token for each byte
    if "stages" in settings:
        settings["stages"] = [shrunk(stage, folder, model, urls) for stage in settings["stages"]]
    return settings


@pytest.fixture
def urls(monkeypatch):
    """The address of a local stand-in for a reward's judge or server, or of our own server for a rule's name."""
    ratings = {"role": "assistant", "content": json.dumps(dict.fromkeys(SYNTHESIS_RUBRIC, 4))}
    processes = []

    def url_for(reward):
        if "token_env" in reward:
            monkeypatch.setenv(reward["token_env"], "made-up")
        if reward.get("name") != "knights_knaves":
            return (judge if reward["type"] == "judge" else server).url
        port = free_port()
        command = [sys.executable, "-m", "paddle_rl", "serve-reward", "--reward", reward["name"], "--port", str(port)]
        processes.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
        assert str(port).encode() in processes[-1].stdout.readline()
        return f"http://127.0.0.1:{port}"

    with Server() as server, Server(lambda _: {"choices": [{"message": ratings}]}) as judge:
        yield url_for
    for process in processes:
        process.terminate()
        process.communicate()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *(pytest.param(name, [], marks=() if name in BY_DEFAULT else pytest.mark.exhaustive) for name in RECIPES),
        pytest.param("r1_pipeline", ["actor.lora=null"], marks=pytest.mark.exhaustive),
        pytest.param("r1_pipeline", ["stages=[{name: grpo}]"], marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_a_recipe_runs(name, overrides, tmp_path, urls):
    load_config(name, overrides)
    model = write_answering_model(tmp_path / "model", AFTER_PREFILL.get(name, "7"))
    if name in OWN_MODELS:
        model = OWN_MODELS[name](tmp_path / "own model")
    settings = shrunk(read_settings(name, overrides)[0], tmp_path, model, urls)
    settings = merged(settings, {"output_dir": str(tmp_path / "run"), "train": {"steps": 2}})
    if name in BY_DEFAULT:
        settings.pop("parallel", None)
    ranks = math.prod(settings.get("parallel", {}).get(key, 1) for key in DEGREES[:3])
    ranks += settings.get("parallel", {}).get("rollout_ranks", 0)
    run = train(settings) if ranks == 1 else train_on_ranks(ranks, settings)[0]

    loaded = load_config(settings)
    for config in [stage.config for stage in loaded.stages] if isinstance(loaded, Pipeline) else [loaded]:
        rows = read_metrics(config.output_dir)
        assert rows[-1]["step"] == (0 if config.method == "eval" else config.train.steps)
        assert not any(value for row in rows for key, value in row.items() if key.endswith(("unscored", "skipped")))
        assert any(key.startswith("eval/") for key in rows[-1]) == config.data.evaluates
    assert (run / "final" / "config.json").exists()
    if name == "ppo_synthesis":
        assert len({row["prompt"] for row in read_rows(run / "judged", "eval/step-2.jsonl")}) == 2 * 3
