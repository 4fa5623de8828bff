"""Malformed and oversized configs."""

import json
import random
import subprocess
import sys

import pytest
import yaml

from paddle_rl import UserError, load_config
from paddle_rl.config import files, yaml_text
from paddle_rl.config.files import dump_config
from tests.config.test_files import MINIMAL
from tests.support.runs import ROOT


def doubling(first, again):
    """Ten times more with each of twelve lines."""
    lines = [f"a{n}: &a{n} " + again.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 13)]
    return "\n".join([f"a0: &a0 {first}", *lines])


REFUSED = {
    "seed: !!bool maybe": "line 7: this is not valid YAML: 'maybe' cannot be read as bool",
    "seed: !!int [1]": "line 7: could not determine a constructor",
    "seed: !!float ''": "line 7: this is not valid YAML",
    "seed: !!timestamp x": "line 7: could not determine a constructor",
    "seed: !!map 1": "line 7: could not determine a constructor",
    'seed: "\\UFFFFFFFF"': "line 7: this escape is no Unicode character",
    'seed: "\\U00110000"': "line 7: this escape is no Unicode character",
    "\nseed: \x01": "line 8: this is not valid YAML: it has a control character",
    "seed: " + "9" * 5000: "line 7: this is not valid YAML",
    "train: {steps: " + "9" * 400 + "}": "line 7: train: 'steps' does not fit in 64 bits",
    "rollout: {prompts_per_step: 1000000000000}": "line 7: rollout.prompts_per_step should be less than",
    "seed: " + "1" * 200_000 + "x": "line 7: seed",
    "seed: " + "$" * 200_000: "line 7: seed should be",
    "? " + "k" * 200_000 + "\n: 1": "unknown key",
    "seed: *nowhere": "line 7: this is not valid YAML",
    "[a]: 1": "line 7: a key must be a single word",
    "<<: 3": "line 7: '<<' takes a section",
    "---\nseed: 1": "line 7: a second document",
    "seed: " + "[" * 100_000: "line 7: values are nested more than 64 deep",
    "seed: " + "{a: " * 100_000: "line 7: values are nested more than 64 deep",
    "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)): "line 70: values are nested",
    "seed: [" + "1, " * 200_000 + "]": "line 7: there are more than 100,000 keys and values",
    "extends: [a, b]": "line 7: 'extends' names one file",
    "extends: " + "a" * 5000: "line 7: There is no config file",
    'extends: "a\\0/b"': "line 7: There is no config file",
    "extends: ~no-such-user/a": "line 7: There is no config file",
    "stages: [" + "{}, " * 300 + "]": "line 7: there are more than 256 stages",
}


@pytest.mark.parametrize("text", REFUSED, ids=lambda text: ascii(text[:24]))
def test_a_refusal_is_short_and_says_where(text, tmp_path):
    (tmp_path / "run.yaml").write_text(MINIMAL + text)
    with pytest.raises(UserError, match=r"run\.yaml") as refusal:
        load_config(tmp_path / "run.yaml")
    assert REFUSED[text] in str(refusal.value) and len(str(refusal.value)) < 2000


@pytest.mark.slow
def test_what_would_fill_the_memory_is_refused_under_a_cap(tmp_path):
    texts = {
        "lists.yaml": MINIMAL + doubling("[x, x]", "[{}]"),
        "merges.yaml": MINIMAL + doubling("{x: 1}", "{{<<: [{}]}}"),
        "text.yaml": MINIMAL + doubling("x" * 100_000, "[{}]"),
        "rows.yaml": "data:\n  train:\n  - " + doubling("[x, x]", "[{}]").replace("\n", "\n    "),
        "deep.json": "[" * 1_000_000,
        "wide.json": json.dumps({"seed": [{}] * 2_000_000}),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with open(tmp_path / "huge.yaml", "w") as file:
        file.truncate(2**33)
    program = (
        "import resource, sys\n"
        "from paddle_rl.cli.main import main\n"
        "import paddle_rl.config.files, psutil\n"
        "resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)\n"
        "print(*(main(['check', file]) for file in sys.argv[1:]))\n"
    )
    paths = [tmp_path / name for name in (*texts, "huge.yaml")]
    done = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == ["2"] * len(paths), done.stderr
    places = [f"{path}, line " for path in paths[:-1]] + [f"{paths[-1]} is larger than 128 MiB"]
    assert all(line.startswith(place) for line, place in zip(done.stderr.splitlines(), places, strict=True))


@pytest.mark.parametrize(
    "override",
    [
        "seed=!!bool maybe",
        'seed="\\UFFFFFFFF"',
        "seed=\udcff",
        "seed=" + "[" * 5000,
        "seed={" + doubling("[x]", "[{}]").replace("\n", ", ") + "}",
        "seed." * 5000 + "a=1",
        "rewards.².weight=1",
        "rewards." + "1" * 5000 + "=1",
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_overrides_have_the_same_limits(override):
    with pytest.raises(UserError, match=r"seed|rewards"):
        load_config(yaml.safe_load(MINIMAL), [override])


def test_a_chain_of_extends_has_an_end(tmp_path):
    (tmp_path / "0.yaml").write_text(MINIMAL)
    for number in range(1, 33):
        (tmp_path / f"{number}.yaml").write_text(f"seed: {number}\nextends: {number - 1}.yaml")
    assert load_config(tmp_path / "31.yaml").seed == 31
    with pytest.raises(UserError, match=r"1\.yaml, line 2: the chain of 'extends' has more than 32 files"):
        load_config(tmp_path / "32.yaml")


def test_aliases_and_merges_mean_what_they_mean_to_pyyaml():
    text = "a: &a {x: 1, y: [2, &s text]}\nb: &b {x: 3, z: *s}\nc: {w: *a, <<: [*a, *b], y: !!str 4}\n'<<': 5"
    assert yaml_text.parse_yaml(text)[0] == yaml.safe_load(text)


def test_an_override_changes_one_use_of_an_anchor():
    config = load_config(yaml.safe_load(MINIMAL), ["rewards=[&r {type: math}, *r]", "rewards.1.weight=2"])
    assert [reward.weight for reward in config.rewards] == [1, 2]


def test_a_long_file_reads_like_a_short_one(tmp_path):
    random_text = random.Random(0)
    rows = [{"prompt": "".join(random_text.choices("a 你👍#:'\"\\\n\t-", k=300)), "label": 0.5} for _ in range(1000)]
    config = load_config(yaml.safe_load(MINIMAL) | {"data": {"train": rows}})
    dump_config(config, file := tmp_path / "long.yaml")
    assert load_config(file) == config
    file.write_text(file.read_text().replace("system_prompt: null", "system_prompt: End with #### 7"))
    with pytest.raises(UserError, match="starts a comment"):
        load_config(file)


def test_rows_have_a_limit_of_their_own_and_a_runs_config_has_none(tmp_path, monkeypatch):
    config = load_config(yaml.safe_load(MINIMAL) | {"data": {"train": [{"prompt": "a" * 20}] * 400}})
    dump_config(config, file := tmp_path / "config.yaml")
    monkeypatch.setattr(yaml_text, "MAX_SETTINGS", 1000)
    assert load_config(file) == config
    monkeypatch.setattr(yaml_text, "MAX_ROW_VALUES", 1000)
    with pytest.raises(UserError, match=r"line \d+: the data rows have more than 1,000"):
        load_config(file)
    for module in files, yaml_text:
        monkeypatch.setattr(module, "MAX_BYTES", 1000)
    (tmp_path / ".paddle-rl").touch()
    assert load_config(file) == config
