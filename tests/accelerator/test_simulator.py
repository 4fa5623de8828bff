"""The harness itself: it must report what would hang a real job."""

from pathlib import Path

import pytest

from tests.accelerator.support import launcher, simulate
from tests.support.layouts import rare

SUM = "all_reduce (sum) of"


@pytest.mark.parametrize(
    ("mistake", "first", "second"),
    [
        ("groups_in_opposite_order", f"{SUM} 5 float32", f"waits for rank 0 in {SUM} 6 float32"),
        ("both_send_first", "send of 3 float32", "waits for rank 0 in send of 3 float32"),
        rare("kinds_differ", f"{SUM} 3 float32", "waits for rank 0 in broadcast (from rank 0) of 3 float32"),
        rare("counts_differ", f"{SUM} 3 float32", f"waits for rank 0 in {SUM} 4 float32"),
        rare("dtypes_differ", f"{SUM} 3 float32", f"waits for rank 0 in {SUM} 3 int32"),
        rare("one_never_comes", f"{SUM} 3 float32", "is not waiting for the device"),
    ],
)
def test_a_deadlock_is_a_failure_that_says_what_each_rank_waited_for(mistake, first, second, tmp_path):
    command = [*launcher(2, tmp_path), Path(__file__).with_name("mistakes.py"), mistake]
    status, output = simulate(command)
    output += "".join(log.read_text() for log in (tmp_path / "log").glob("workerlog.*"))
    assert status != 0 and "sim: deadlock" in output and "completed" not in output, output
    assert f"rank 0 waits for rank 1 in {first}" in output and f"rank 1 {second}" in output
