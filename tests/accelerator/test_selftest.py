"""`paddle-rl selftest` on sound devices and on faulty ones."""

import json
import sys
from pathlib import Path

import pytest

from tests.accelerator.support import launcher, simulate
from tests.support.layouts import rare, slow
from tests.support.runs import ROOT, run_command

SECRET = "hf_made-up-secret"
ON_EVERY_DEVICE = ["sampler against trainer, float32", "GRPO learns", "a stopped run resumes", "offload"]


def selftest(folder, *options, start=simulate, launch=(), **environment):
    """Returns the exit status, the lines by check, and the report."""
    files = ["--folder", folder, "--report", folder / "report.json"]
    command = [*launch, Path(sys.executable).with_name("paddle-rl"), "selftest", *files, *options]
    status, output = start(list(map(str, command)), 900, HF_TOKEN=SECRET, HF_HUB_OFFLINE=1, **environment)
    assert (folder / "report.json").exists(), output
    text = (folder / "report.json").read_text()
    assert SECRET not in text + output
    report = json.loads(text)
    lines = {
        line[6:].split(": ")[0]: line for line in output.splitlines() if line[:6] in ("PASS  ", "FAIL  ", "SKIP  ")
    }
    assert [check["name"] for check in report["checks"]] == list(lines), output
    assert (status == 0) == report["passed"] == (not failures(lines)), output
    return lines, report


def failures(lines):
    return {name: line for name, line in lines.items() if line.startswith("FAIL")}


def assert_passed(lines, *names):
    assert {name: line for name, line in lines.items() if not line.startswith("PASS")} == {}
    assert {*ON_EVERY_DEVICE, *names} <= lines.keys()


def test_the_cpu_passes(tmp_path, tiny_model):
    lines, report = selftest(tmp_path, "--device", "cpu", "--model", tiny_model, start=run_command)
    assert_passed(lines, "kernel decode_attention", "sampler against trainer, real weights")
    assert "paddlepaddle" in report["ranks"][0]["versions"] and report["ranks"][0]["hardware"]["device"] == "cpu"
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


@pytest.mark.exhaustive
def test_one_device_passes(tmp_path):
    lines, _ = selftest(tmp_path)
    assert_passed(lines, "device against the CPU, float32", "device against the CPU, bfloat16")
    assert "sim:0 with 16.0 GiB, training in bfloat16" in lines["device"]


@pytest.mark.parametrize("ranks", [rare(2), slow(4), rare(8)])
def test_several_devices_pass(ranks, tmp_path):
    lines, report = selftest(tmp_path, launch=launcher(ranks, tmp_path))
    assert_passed(lines, "collectives", "shared folder", f"sharding {ranks}, stage 3", "pipeline 2")
    assert [rank["hardware"]["device"] for rank in report["ranks"]] == [f"sim:{rank}" for rank in range(ranks)]
    assert not list(tmp_path.glob(".selftest-*"))


@pytest.mark.exhaustive
def test_cpu_ranks_pass_beside_unused_devices(tmp_path):
    lines, _ = selftest(tmp_path, "--device", "cpu", launch=launcher(2, tmp_path), GLOO_SOCKET_IFNAME="lo")
    assert_passed(lines, "resharding from tensor 2 to 1")
    assert "over gloo" in lines["collectives"]


@pytest.mark.parametrize(
    ("fault", "kernels"),
    [
        slow("wrong:fused_rms_norm_ext_grad", ["rms_norm"]),
        rare("wrong:fused_rotary_position_embedding", ["split_and_rotate", "decode_projected"]),
        rare("wrong:flash_attn_unpadded", ["decode_attention", "decode_projected"]),
        rare("wrong:fused_linear_param_grad_add", ["add_outer_product"]),
        rare("wrong:addmm", ["bind_projection"]),
        rare("rounded_scores", ["packed_attention", "prefill_attention", "decode_attention"]),
    ],
)
def test_a_wrong_fused_kernel_fails_its_own_line_and_no_other(fault, kernels, tmp_path):
    lines, _ = selftest(tmp_path, SIM_FAULTS=fault)
    assert list(failures(lines)) == [f"kernel {name}" for name in kernels]
    assert all("differs from the portable one" in line and "bug report" in line for line in failures(lines).values())


@pytest.mark.exhaustive
def test_a_wrong_basic_operator_shows_against_the_cpu(tmp_path):
    """The portable kernels use it too, so no comparison on the device alone could see it."""
    lines, _ = selftest(tmp_path, SIM_FAULTS="wrong:swiglu_grad")
    assert "Do not train on this device" in failures(lines)["device against the CPU, float32"]


@pytest.mark.exhaustive
def test_links_that_never_answer_fail_the_collectives_and_leave_a_report(tmp_path):
    (tmp_path / "impatient.py").write_text(
        "import os, sys, time\n"
        "import paddle.distributed, paddle_rl.selftest.runs, paddle_rl.cli.main\n"
        f"sys.path.append({str(ROOT)!r})\n"
        "from tests.accelerator import late_clock\n"
        "late_clock.hold()\n"
        "paddle_rl.selftest.runs.STALL_SECONDS = 20\n"
        "all_reduce = paddle.distributed.all_reduce\n"
        "def unanswered(*arguments, **options):\n"
        "    time.sleep(1000) if os.environ['PADDLE_TRAINER_ID'] == '1' else late_clock.start()\n"
        "    return all_reduce(*arguments, **options)\n"
        "paddle.distributed.all_reduce = unanswered\n"
        "paddle_rl.cli.main.main(sys.argv[2:])\n"
    )
    lines, _ = selftest(tmp_path, launch=[*launcher(2, tmp_path), tmp_path / "impatient.py"])
    assert list(failures(lines)) == ["collectives"] and "GRPO learns" in lines
    assert "no progress for 20 s" in lines["collectives"] and "NCCL_SOCKET_IFNAME" in lines["collectives"]
    assert "checkpoint" not in lines["collectives"]


@pytest.mark.exhaustive
def test_an_operator_that_the_device_lacks_is_no_failure(tmp_path):
    lines, _ = selftest(tmp_path, SIM_FAULTS="missing:flash_attn_unpadded")
    assert failures(lines) == {} and lines["kernel decode_attention"].startswith("SKIP")
