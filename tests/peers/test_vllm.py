"""A real vLLM server on loopback. PADDLE_RL_VLLM_PYTHON names the interpreter of an environment that has vLLM."""

import os
import signal
import subprocess
import time

import httpx
import pytest

from paddle_rl import RunStopped
from paddle_rl.hub import resolve_model
from tests.support.runs import free_port, read_rows, settings, train

pytestmark = [pytest.mark.peer, pytest.mark.exhaustive]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    **{"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
    **{"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
}


@pytest.fixture(scope="module")
def url():
    if "PADDLE_RL_VLLM_PYTHON" not in os.environ:
        pytest.skip("PADDLE_RL_VLLM_PYTHON is not set")
    port, model = free_port(), resolve_model(MODEL, key="model")
    command = [os.environ["PADDLE_RL_VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--enforce-eager"]
    command += ["--max-model-len", "512", "--logprobs-mode", "processed_logprobs"]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True) as process:
        try:
            while True:
                assert process.poll() is None, "the server has ended"
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                except httpx.HTTPError:
                    time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def job(folder, url, rollout=None, **changes):
    own = {"prompts_per_step": 2, "max_new_tokens": 12, "server": {"type": "vllm", "url": url}, **(rollout or {})}
    data = {"train": "task:word_problems", "eval": {"path": "task:word_problems", "count": 2}}
    return settings(folder, MODEL, algorithm={"kl_coef": 0}, data=data, rollout=own, **changes)


@pytest.mark.parametrize(
    "rollout", [{"temperature": 0.8}, {"staleness": 1, "partial_tokens": 8, "stop": ["."]}], ids=str
)
def test_it_drives_three_steps(rollout, url, tmp_path):
    rows = read_rows(train(job(tmp_path, url, rollout, actor={"lora": {"rank": 8}})))[1:]
    print("gaps", [row["policy/logprob_gap"] for row in rows])
    assert len(rows) == 3 and all(row["policy/logprob_gap"] < 1e-3 for row in rows)
    assert rows[-1]["grad_norm"] > 0


def test_a_reload_that_leaves_the_tied_head_as_it_was_is_caught(url, tmp_path):
    """The CPU build of vLLM 0.32 does that."""
    with pytest.raises(RunStopped, match="reload of the weights may be incomplete") as stop:
        train(job(tmp_path, url, optimizer={"lr": 3e-4}))
    print(stop.value)
    assert (tmp_path / "checkpoints/step-1").exists()
