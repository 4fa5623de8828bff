"""Mixtures and delta nets under every layout against one process, on real gloo ranks."""

import pytest

from paddle_rl import UserError
from paddle_rl.parallel.layout import Layout
from tests.support.layouts import EVERYTHING, layout_id, rare, sharded, slow
from tests.support.mixtures import FOR_STAGE_3, JOBS, rewind
from tests.support.runs import read_metrics, settings, train, train_on_ranks

TWO = {"expert": 2}


@pytest.mark.parametrize(
    ("ranks", "parallel", "names"),
    [
        (2, TWO, ["idle", "lora"]),
        rare(2, TWO, ["ppo", "nf4", "adafactor"]),
        slow(4, TWO | {"tensor": 2, "sequence": True}, ["idle", "lora"]),
        slow(4, TWO | {"pipeline": 2}, ["idle"]),
        slow(4, TWO | {"sharding": 4, "sharding_stage": 3}, ["idle"]),
        # Ranks that run different experts under stage 3 still enter the same collectives.
        slow(2, sharded(3, offload=EVERYTHING), ["idle"]),
        rare(2, sharded(3, offload=EVERYTHING), FOR_STAGE_3),
        rare(2, sharded(2, rollout_tensor=2), [*JOBS]),
        rare(2, {"tensor": 2}, [*JOBS]),
        rare(2, {"pipeline": 2}, [*JOBS]),
        rare(2, TWO | sharded(1), [*JOBS]),
        rare(2, TWO | sharded(2, offload=EVERYTHING), [*JOBS]),
        rare(2, TWO | sharded(3, rollout_tensor=2), FOR_STAGE_3),
        rare(3, TWO | {"rollout_ranks": 1}, ["idle", "lora"]),
        rare(4, TWO, [*JOBS]),
        rare(4, TWO | {"tensor": 2}, [*JOBS]),
        rare(4, TWO | {"tensor": 2, "sequence": True, "rollout_tensor": 1}, [*JOBS]),
        rare(4, TWO | {"pipeline": 2, "offload": EVERYTHING}, [*JOBS]),
        rare(4, TWO | {"sharding": 4, "sharding_stage": 1}, [*JOBS]),
        rare(4, TWO | {"sharding": 4, "sharding_stage": 2}, [*JOBS]),
        rare(4, TWO | {"sharding": 4, "sharding_stage": 3}, FOR_STAGE_3),
        rare(4, {"expert": 4} | sharded(2), [*JOBS]),
    ],
    ids=layout_id,
)
def test_layout_trains_as_one_process_does(ranks, parallel, names, tmp_path, mixtures):
    runs = train_on_ranks(ranks, *mixtures.under(parallel, tmp_path, names))
    if "rollout_ranks" in parallel:
        assert all("Generation has ranks of its own" in (run / "train.log").read_text() for run in runs)
    mixtures.assert_as_one_process(runs)


def test_the_idle_job_leaves_one_rank_without_tokens(mixtures):
    assert all(row["experts/unvisited"] >= 0.5 for row in read_metrics(mixtures.expected("idle")))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        slow((2, TWO), (2, {"tensor": 2})),
        rare((4, TWO | {"tensor": 2}), (4, TWO | {"sharding": 4, "sharding_stage": 3})),
        rare((4, TWO | {"pipeline": 2}), (4, {"expert": 4})),
    ],
    ids=lambda value: layout_id(value[1]),
)
def test_a_checkpoint_continues_under_another_layout(first, second, tmp_path, mixtures):
    names = FOR_STAGE_3 if second[1].get("sharding_stage") == 3 else ["ppo", "adafactor"]
    for step, (ranks, parallel) in enumerate([first, second], 1):
        for run in train_on_ranks(ranks, *mixtures.under(parallel, tmp_path, names)):
            rewind(run, step)
    runs = [train(mixtures.job(name, tmp_path)) for name in names]
    assert all((run / "train.log").read_text().count("Continuing from") == 2 for run in runs)
    mixtures.assert_as_one_process(runs)


@pytest.mark.parametrize(("data", "sharding", "expert"), [(4, 1, 2), (1, 4, 2), (2, 2, 4), (3, 4, 6), (6, 2, 3)])
def test_each_expert_has_one_holder_in_each_seat(data, sharding, expert):
    layout = Layout(data, 2, sharding, 2, 3, expert=expert)
    seats = [layout.seat(rank, of_experts=True) for rank in range(layout.ranks)]
    assert len({(layout.place(rank), seat) for rank, seat in enumerate(seats)}) == layout.ranks
    for rank, seat in enumerate(seats):
        assert seat.data * seat.sharding * expert == layout.replicas
        assert layout.rank_in_seat(layout.place(rank), seat.data_rank, seat.sharding_rank, of_experts=True) == rank


def test_a_degree_that_cannot_work_is_refused(tmp_path, tiny_model, mixtures):
    with pytest.raises(UserError, match=r"parallel\.expert has no effect"):
        train(settings(tmp_path / "dense", tiny_model, parallel=TWO))
    with pytest.raises(UserError, match=r"which is 1, and the 8 experts\. It can be 1\."):
        train(mixtures.job("idle", tmp_path, parallel=TWO))
