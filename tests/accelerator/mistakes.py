"""`mistakes.py NAME`, under the launcher: two ranks make calls that no collective library could complete."""

import os
import sys
import time

import paddle
import paddle.distributed as dist

from paddle_rl.device import select_device


def both_send_first(rank):
    dist.send(paddle.ones([3]), 1 - rank)
    dist.recv(paddle.empty([3]), 1 - rank)


def kinds_differ(rank):
    if rank == 0:
        dist.all_reduce(paddle.ones([3]))
    else:
        dist.broadcast(paddle.ones([3]), 0)


def counts_differ(rank):
    dist.all_reduce(paddle.ones([3 + rank]))


def dtypes_differ(rank):
    dist.all_reduce(paddle.ones([3], ["float32", "int32"][rank]))


def groups_in_opposite_order(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for group in groups:
        dist.all_reduce(paddle.ones([1]), group=group)
    for number in (0, 1) if rank == 0 else (1, 0):
        dist.all_reduce(paddle.ones([5 + number]), group=groups[number])


def one_never_comes(rank):
    dist.all_reduce(paddle.ones([1]))
    os.environ["SIM_DEADLINE_SECONDS"] = "20"  # only now, so that starting may take any time
    time.sleep(1000 * rank)
    dist.all_reduce(paddle.ones([3]))


if __name__ == "__main__":
    select_device("sim")
    dist.init_parallel_env()
    globals()[sys.argv[1]](dist.get_rank())
    print("completed")
