"""A process runs one version of the user's code, and can tell it from another."""

import shutil
import sys

import pytest

from paddle_rl.user_code import code_digests, code_held, load_object
from tests.rewards.support import run, sample, scorer, values

FILES = {
    "main_reward.py": """
import importlib, os
import early_part
hidden = importlib.import_module("hidden" + "_part")
def f(solution_str):
    from late_parts import inner
    if solution_str == "die":
        os._exit(1)
    return 1 + early_part.WORTH + hidden.WORTH + inner.WORTH
""",
    "early_part.py": "WORTH = 10",
    "hidden_part.py": "WORTH = 100",
    "late_parts/__init__.py": "",
    "late_parts/inner.py": "from .leaf import WORTH",
    "late_parts/leaf.py": "WORTH = 1000",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, source in FILES.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(source)
    monkeypatch.chdir(tmp_path / "code")
    yield tmp_path / "code"
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith(("main_reward", "early_", "hidden_", "late_parts"))]:
        del sys.modules[name]


def double_everything(folder):
    for name, source in FILES.items():
        (folder / name).write_text(source.replace("= 1", "= 2").replace("return 1", "return 2"))


@pytest.mark.parametrize("spec", ["main_reward.py:f", "main_reward:f"])
def test_a_replaced_worker_runs_the_code_that_was_loaded(folder, spec):
    with scorer({"type": "python", "function": spec}) as opened:
        digests = code_digests([spec])
        double_everything(folder)
        assert values(run(opened, [sample(text) for text in ("x", "die", "x")])) == [1111, None, 1111]
        assert code_digests([spec]) == digests
    assert set(digests) == set(FILES)


def test_edits_count_in_the_next_run_and_not_in_the_next_stage(folder):
    spec = "main_reward.py:f"
    with code_held():
        load_object(spec, key="k")
        before = code_digests([spec])
        double_everything(folder)
        assert load_object(spec, key="k")("x") == 1111
    assert load_object(spec, key="k")("x") == 2222
    changed = {name for name, digest in code_digests([spec]).items() if digest != before[name]}
    assert changed == {"main_reward.py", "early_part.py", "hidden_part.py", "late_parts/leaf.py"}


def test_digests_survive_a_move_and_leave_out_libraries(folder):
    load_object("main_reward.py:f", key="k")
    before = code_digests(["main_reward.py:f", "json:loads", "numpy:mean", len])
    moved = shutil.move(folder, folder.with_name("elsewhere"))
    forget_modules()
    load_object(f"{moved}/main_reward.py:f", key="k")
    assert code_digests([f"{moved}/main_reward.py:f"]) == before


def test_a_function_without_a_file_is_known_by_what_it_computes():
    def digests(source):
        names = {}
        exec(source, names)
        return code_digests([names["f"]])

    source = "SCALE = 2\ndef g(x): return x + 1\ndef f(x): return SCALE * g(x)\nsteps = 5"
    assert digests(source) == digests("\n\n" + source.replace("steps = 5", "steps = 9"))
    for old, new in ("x + 1", "x - 1"), ("= 2", "= 3"), ("* g", "/ g"):
        assert digests(source) != digests(source.replace(old, new))
