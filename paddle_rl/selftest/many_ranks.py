"""The checks that the ranks of a job make together."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_rl.errors import UserError
from paddle_rl.run.process import require_shared_folder
from paddle_rl.selftest import runs, tiny_model
from paddle_rl.selftest.check import Check, CheckFailed, CheckSkipped
from paddle_rl.selftest.one_device import ALL_OFFLOADS, REPORT_IT, DeviceChecks
from paddle_rl.tensors import to_tensor

ELEMENTS = 1 << 18  # of a test message: large enough for the libraries' path for bulk data
BUCKET_MB = 0.1  # so that a reshard takes several rounds


class DistributedChecks:
    def __init__(self, trainer: runs.TinyTrainer, alone: DeviceChecks, dtype: str) -> None:
        """`alone` gives the runs on one device that these are compared with."""
        self._trainer = trainer
        self._world = trainer.world
        self._alone = alone
        self._dtype = dtype
        self._folder_is_shared = False
        self._names = map(str, count())

    def checks(self) -> Iterator[Check]:
        remedy = "Check the links and drivers, and that NCCL_SOCKET_IFNAME or its like names the right interface."
        yield Check("collectives", self._check_collectives, remedy, collective=True)
        remedy = "Give --folder, and later output_dir, a place on a file system that all nodes mount."
        yield Check("shared folder", self._check_shared_folder, remedy, collective=True)
        for name, parallel in layouts_for(self._world.ranks).items():
            remedy = f"Do not train with this setting of `parallel`. {REPORT_IT}"
            yield Check(name, partial(self._check_layout, parallel), remedy, collective=True)
        remedy = f"Check that the shared folder shows new files at once. {REPORT_IT}"
        yield Check("a stopped run resumes under another layout", self._check_resuming, remedy, collective=True)

    def _check_collectives(self) -> str:
        dtypes = list(dict.fromkeys(["float32", self._dtype]))
        # Every rank makes every call before any of them judges, or the others would wait for it.
        wrong = [f"{name} in {dtype}" for dtype in dtypes for name in self._wrong_collectives(dtype)]
        if wrong:
            raise CheckFailed(f"wrong numbers from {', '.join(wrong)}")
        return f"six collectives and a ring of sends in {' and '.join(dtypes)}, over {self._trainer.device.backend}"

    def _wrong_collectives(self, dtype: str) -> Iterator[str]:
        """Tries each collective, and yields the names of those that give wrong numbers on this rank."""
        rank = self._world.rank
        ranks = self._world.ranks
        length = ELEMENTS // ranks * ranks

        def values_of(sender: int) -> np.ndarray:
            """Zeros and ones, few enough that any sum of them is exact in 16 bits."""
            return np.random.default_rng(sender).random(length) < min(0.5, 32 / ranks)

        def own() -> paddle.Tensor:
            return to_tensor(values_of(rank), "float32").astype(dtype)

        def differs(tensor: paddle.Tensor, expected: np.ndarray) -> bool:
            return not np.array_equal(tensor.astype("float32").numpy(), expected)

        total = np.sum([values_of(sender) for sender in range(ranks)], axis=0)
        summed = own()
        dist.all_reduce(summed)
        if differs(summed, total):
            yield "all_reduce"
        summed = own()
        dist.reduce(summed, dst=ranks - 1)
        if rank == ranks - 1 and differs(summed, total):
            yield "reduce"
        copied = own()
        dist.broadcast(copied, src=ranks - 1)
        if differs(copied, values_of(ranks - 1)):
            yield "broadcast"
        parts: list[paddle.Tensor] = []
        dist.all_gather(parts, own())
        if any(differs(part, values_of(sender)) for sender, part in enumerate(parts)):
            yield "all_gather"
        share = paddle.empty([length // ranks], dtype)
        dist.stream.reduce_scatter(share, own())
        if differs(share, np.split(total, ranks)[rank]):
            yield "reduce_scatter"
        # As between experts, the shares differ: each rank takes one number more than the one before it.
        sent, arrived = list(range(1, ranks + 1)), paddle.empty([ranks * (rank + 1)], dtype)
        outgoing = to_tensor(np.resize(values_of(rank), sum(sent)), "float32").astype(dtype)
        dist.alltoall_single(arrived, outgoing, in_split_sizes=sent, out_split_sizes=[rank + 1] * ranks)
        shares = (np.split(np.resize(values_of(sender), sum(sent)), np.cumsum(sent)) for sender in range(ranks))
        if differs(arrived, np.concatenate([own_share[rank] for own_share in shares])):
            yield "all_to_all"
        received = paddle.empty([length], dtype)
        send = dist.P2POp(dist.isend, own(), (rank + 1) % ranks)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % ranks)
        operations = [send, receive] if rank % 2 else [receive, send]  # they cannot all send first
        for task in dist.batch_isend_irecv(operations):
            task.wait()
        if differs(received, values_of((rank - 1) % ranks)):
            yield "send and receive"

    def _check_shared_folder(self) -> str:
        try:
            require_shared_folder(self._trainer.folder, self._world)
        except UserError:
            raise CheckFailed(f"not every rank sees rank 0's files in {self._trainer.folder.parent}") from None
        self._folder_is_shared = True
        return f"all {self._world.ranks} ranks see rank 0's files"

    def _check_layout(self, parallel: dict[str, Any]) -> str:
        self._need_shared_folder()
        parallel = {**parallel, "bucket_mb": BUCKET_MB}
        run = self._trainer.train(next(self._names), runs.grpo(), parallel)
        rounded = None
        if self._dtype != "float32":
            of_training = {key: value for key, value in parallel.items() if key not in ("rollout_tensor", "bucket_mb")}
            rounded = self._trainer.train(next(self._names), runs.fine_tuning(self._dtype), of_training)
            # Fused attention serves only in 16 bits. This run stops if its sampler and trainer disagree.
            self._trainer.train(next(self._names), runs.one_rollout(self._dtype), parallel)
        if self._world.rank != 0:
            return ""
        measured = runs.compare_runs(run, self._alone.plain_run)
        if rounded:
            measured += f"; in {self._dtype}, {runs.compare_gradients(rounded, self._alone.exact_gradients)}"
        return measured

    def _check_resuming(self) -> str:
        self._need_shared_folder()
        self._trainer.interrupt("stopped", runs.grpo(), {"sharding": self._world.ranks, "sharding_stage": 3})
        run = self._trainer.train("stopped", runs.grpo())
        return runs.compare_runs(run, self._alone.plain_run) if self._world.rank == 0 else ""

    def _need_shared_folder(self) -> None:
        if not self._folder_is_shared:
            raise CheckSkipped("it needs a shared folder")


def layouts_for(ranks: int) -> dict[str, dict[str, Any]]:
    """Each kind of layout that these ranks and the tiny model allow. Ranks that are left over are data parallel."""
    layouts: dict[str, dict[str, Any]] = {f"data parallel {ranks}": {}}
    for stage in 1, 2, 3:
        layouts[f"sharding {ranks}, stage {stage}"] = {"sharding": ranks, "sharding_stage": stage}
    layouts[f"sharding {ranks} with offload"] = {"sharding": ranks, "sharding_stage": 2, "offload": ALL_OFFLOADS}
    for stages in range(2, tiny_model.LAYERS + 1):
        if ranks % stages == 0:
            layouts[f"pipeline {stages}"] = {"pipeline": stages}
    if ranks % 2 == 0:
        tensor = max(degree for degree in (2, 4, 8) if ranks % degree == 0)
        layouts[f"tensor {tensor}"] = {"tensor": tensor}
        layouts["tensor 2 with sequence parallelism"] = {"tensor": 2, "sequence": True}
        layouts[f"resharding from tensor {tensor} to 1"] = {"tensor": tensor, "rollout_tensor": 1}
        layouts[f"resharding from tensor 1 to {tensor}"] = {"rollout_tensor": tensor}
    if ranks % 4 == 0:
        layouts["tensor 2 × pipeline 2"] = {"tensor": 2, "sequence": True, "pipeline": 2}
        layouts[f"tensor 2 × sharding {ranks // 2}, stage 3"] = {
            "tensor": 2,
            "sharding": ranks // 2,
            "sharding_stage": 3,
        }
        layouts[f"pipeline 2 × sharding {ranks // 2}"] = {"pipeline": 2, "sharding": ranks // 2}
    if ranks % 8 == 0:
        everything = {"tensor": 2, "sequence": True, "pipeline": 2, "sharding": ranks // 4, "offload": ["frozen"]}
        layouts[f"tensor 2 × pipeline 2 × sharding {ranks // 4}"] = everything
    return layouts
