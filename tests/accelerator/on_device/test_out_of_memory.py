"""Real failed allocations, in each phase of a step. test_failures.py has the reshard, which needs two ranks."""

from contextlib import suppress

import paddle
import pytest

from paddle_rl.errors import RunStopped
from paddle_rl.parallel.phases import REMEDIES, Phases
from paddle_rl.parallel.world import World
from tests.accelerator.controls import set_memory_budget
from tests.support.answering import DEMONSTRATIONS, supervised
from tests.support.layouts import EVERYTHING
from tests.support.runs import ROWS, assert_identical_runs, settings, train
from tests.support.tiny import write_tiny_model

SETTING_TO_LOWER = {
    "start-up": "other processes",
    "load": "parallel.offload",
    "rollout": "rollout.max_sequences",
    "reward": "train.micro_batch_tokens",
    "reference": "train.micro_batch_tokens",
    "teacher": "teacher.quantization",
    "values": "train.micro_batch_tokens",
    "old_policy": "train.micro_batch_tokens",
    "update": "train.micro_batch_tokens",
    "save": "parallel.offload",
    "eval": "rollout.max_sequences",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=512, scale=0.05)


def job(folder, model):
    """It has every phase, and with offload each begins by fetching tensors."""
    reward = write_tiny_model(folder.with_name("reward"), hidden_size=128, intermediate_size=512, classifier=True)
    return settings(
        folder,
        model,
        method="distill",
        teacher={"path": str(model)},
        algorithm={"name": "ppo", "kl_coef": 0.05},
        data={"train": ROWS[:12], "eval": ROWS[12:]},
        rewards=[{"type": "model", "path": str(reward)}],
        train={"steps": 2, "save_every": 1, "mini_batch_prompts": 2},
        parallel={"offload": EVERYTHING},
    )


@pytest.fixture
def exhaust_at(monkeypatch):
    """Takes all memory away as the run enters a phase, once the checkpoint `after`, if one is given, is begun."""
    enter, taken = Phases.__call__, []

    def arrange(phase, after=None):
        def entered(phases, name, **options):
            if name == phase and (after is None or after.exists() or any(after.parents[1].glob(".draft-step-*"))):
                set_memory_budget(0)
                for power in range(24, 7, -1):  # the gaps in what Paddle has reserved
                    with suppress(OSError):
                        while True:
                            taken.append(paddle.empty([2**power], "uint8"))
            return enter(phases, name, **options)

        monkeypatch.setattr(Phases, "__call__", entered)

    return arrange


def test_no_phase_is_left_out():
    assert {*SETTING_TO_LOWER, "reshard"} == REMEDIES.keys()


@pytest.mark.parametrize(("phase", "setting"), SETTING_TO_LOWER.items())
def test_the_message_names_the_phase_and_the_setting(phase, setting, tmp_path, model, exhaust_at):
    exhaust_at(phase, after=None if phase in ("start-up", "load") else tmp_path / "run/checkpoints/step-1")
    with pytest.raises(RunStopped, match=f"Out of memory in the {phase} phase.*{setting}"):
        train(job(tmp_path / "run", model))


def test_an_evaluation_that_generates_nothing_names_its_own_setting(tmp_path, model, exhaust_at):
    exhaust_at("eval")
    data = {"train": DEMONSTRATIONS[:8], "eval": DEMONSTRATIONS[8:]}
    with pytest.raises(RunStopped, match=r"Out of memory in the eval phase\. Lower train\.micro_batch_tokens"):
        train(supervised("sft", tmp_path / "run", model, data=data, parallel={"offload": EVERYTHING}))


def test_the_same_command_continues_once_there_is_memory(tmp_path, model, exhaust_at, monkeypatch):
    exhaust_at("update", after=tmp_path / "run/checkpoints/step-1")
    with pytest.raises(RunStopped, match="Out of memory"):
        train(job(tmp_path / "run", model))
    monkeypatch.undo()
    set_memory_budget()
    assert_identical_runs(train(job(tmp_path / "run", model)), train(job(tmp_path / "unbroken", model)))


def test_a_failure_inside_a_backward_hook_is_recognised():
    """Sharding stage 2 uses such hooks, from which Paddle raises another error in place of the first."""
    weight = paddle.create_parameter([4], "float32")
    weight._register_backward_hook(lambda *_: paddle.empty([2**40], "uint8"))
    with pytest.raises(RunStopped, match="Out of memory in the update phase"), Phases(World())("update"):
        weight.sum().backward()
