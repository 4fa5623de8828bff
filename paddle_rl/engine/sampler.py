"""From logits to tokens. What a draw needs of the host goes up with the integers of the forward pass."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl import kernels
from paddle_rl.engine.noise import Words, race_noise
from paddle_rl.engine.scheduler import Scheduler
from paddle_rl.errors import RunStopped
from paddle_rl.records import Floats, Ints, Sampling
from paddle_rl.tensors import Upload, counting

Uploaded = Callable[[], Tensor]


class Draw(NamedTuple):
    """For the running sequences that sample alike. What they do not need is None."""

    sampling: Sampling
    places: Ints  # among the running
    rows: Uploaded | None  # the same, unless they are all
    noise: Uploaded | None
    history: Uploaded | None  # [sequences, longest], the tokens to penalise
    bans: tuple[Uploaded, Uploaded] | None  # the stop tokens of each sequence, and what to add to their logits


def logit_copies(sampling: Sampling) -> int:
    """How many tensors of the size of the logits a draw holds at most, on an accelerator."""
    is_shaped = sampling.repetition_penalty != 1 or sampling.min_new_tokens > 0
    return 5 + 2 * is_shaped + 7 * (sampling.top_p < 1)  # a flat row has the whole vocabulary sorted


def plan_draws(
    scheduler: Scheduler,
    stop_token_ids: Collection[int],
    vocabulary: int,
    upload: Upload,
    make_noise: Callable[[Words, Ints, int], Floats] = race_noise,
) -> list[Draw]:
    running, groups = scheduler.running, scheduler.by_sampling()
    lengths = scheduler.lengths[running]
    generated = lengths - scheduler.prompt_lengths[running]
    noise = None
    if not all(sampling.greedy for sampling in groups):
        noise = make_noise(scheduler.seeds[running], generated, kernels.noise_width(vocabulary))
    draws = []
    for sampling, places in groups.items():
        rows = own_noise = history = bans = None
        if len(groups) > 1:
            rows = upload.add(places)
        if noise is not None and not sampling.greedy:
            own_noise = upload.add(noise if rows is None else noise[places])
        if sampling.repetition_penalty != 1:
            columns = np.minimum(np.arange(lengths[places].max()), lengths[places, None] - 1)
            history = upload.add(scheduler.tokens[running[places, None], columns])
        too_short = generated[places] < sampling.min_new_tokens
        if too_short.any() and (stops := sorted(token for token in stop_token_ids if token < vocabulary)):
            bans = upload.add(np.tile(stops, (len(places), 1))), upload.add(np.where(too_short, -np.inf, 0)[:, None])
        draws.append(Draw(sampling, places, rows, own_noise, history, bans))
    return draws


def draw_tokens(logits: Tensor, draws: list[Draw]) -> tuple[Ints, Floats]:
    """The next token of each running sequence, and its log-probability. `logits` is [running, vocabulary]."""
    results = [_draw(logits, draw) for draw in draws]
    drawn = np.empty((logits.shape[0], 2), np.float32)
    on_device = results[0] if len(results) == 1 else paddle.concat(results)
    drawn[np.concatenate([draw.places for draw in draws])] = on_device.numpy()
    if not np.isfinite(drawn).all():
        raise RunStopped(
            "The model's logits are not finite, so nothing can be sampled. If training diverged, lower "
            "optimizer.lr and resume from an earlier checkpoint; if float16 overflowed, use bfloat16."
        )
    return drawn[:, 0].astype(np.int64), drawn[:, 1]


def _draw(logits: Tensor, draw: Draw) -> Tensor:
    """Penalties and cut-offs shape the draw, not the log-probability."""
    sampling = draw.sampling
    shaped = logits = logits if draw.rows is None else paddle.gather(logits, draw.rows())
    if draw.history:
        columns, penalty = draw.history(), sampling.repetition_penalty
        seen = paddle.index_sample(shaped, columns)
        shaped = _with_columns(shaped, columns, paddle.where(seen > 0, seen / penalty, seen * penalty))
    if draw.bans:
        columns, bans = (uploaded() for uploaded in draw.bans)
        shaped = _with_columns(shaped, columns, paddle.index_sample(shaped, columns) + bans)
    noise = draw.noise() if draw.noise else None
    return kernels.draw(logits, shaped, noise, sampling.temperature, sampling.top_k, sampling.top_p)


def _with_columns(logits: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    # paddle.put_along_axis would wait for the device to check the columns.
    rows = counting(1 << logits.shape[0].bit_length(), "int64", paddle.get_device())[: logits.shape[0]]
    flat_index = columns.astype("int64") + rows.unsqueeze(1) * logits.shape[1]
    return paddle.scatter(logits.flatten(), flat_index.flatten(), values.flatten()).reshape(logits.shape)
