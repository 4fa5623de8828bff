"""When a response ends, and what its text is."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from paddle_rl.engine.scheduler import Request, Scheduler
from paddle_rl.records import Completion, FinishReason, Floats, Ints, Sampling


class Detokenizer(Protocol):
    @property
    def stop_token_ids(self) -> frozenset[int]: ...

    def decode(self, ids: Ints, /, *, keep_special: bool = False) -> str: ...


def take_finished(scheduler: Scheduler, tokenizer: Detokenizer) -> dict[Request, Completion]:
    """Remove the sequences whose newest token ends or pauses their response."""
    reasons: dict[int, FinishReason] = {}
    for sampling, places in scheduler.by_sampling().items():
        reasons |= _finish_reasons(scheduler, scheduler.running[places], sampling, tokenizer)
    completions = {}
    for slot, finish in reasons.items():
        sequence = scheduler.remove(slot)
        request = sequence.request
        response = sequence.tokens[len(request.token_ids) :].copy()
        completion = completion_of(response, sequence.logprobs, finish, request.sampling, tokenizer)
        completions[request] = replace(completion, routes=sequence.routes)
    return completions


def completion_of(
    response: Ints, logprobs: Floats, finish: FinishReason, sampling: Sampling, tokenizer: Detokenizer
) -> Completion:
    """A response that was cut short of `max_new_tokens` is paused."""
    if finish == "length" and len(response) < sampling.max_new_tokens:
        return Completion(response, logprobs, finish, "", "", is_paused=True)
    raw_text = tokenizer.decode(response, keep_special=True)
    return Completion(response, logprobs, finish, _text(response, finish, sampling, tokenizer), raw_text)


def first_stop(response: Ints, known: int, sampling: Sampling, tokenizer: Detokenizer) -> tuple[int, FinishReason]:
    """Where our engine would have ended a response that was drawn elsewhere. Its first `known` tokens did not."""
    text = tokenizer.decode(response, keep_special=True) if sampling.stop else ""
    has_stop_string = any(stop in text for stop in sampling.stop)
    for length in range(known + 1, len(response) + 1):
        if response[length - 1] in tokenizer.stop_token_ids:
            return length, "stop_token"
        if has_stop_string and _ends_in_stop_string(response[:length], sampling, tokenizer):
            return length, "stop_string"
    return len(response), "length"


def _finish_reasons(
    scheduler: Scheduler, slots: Ints, sampling: Sampling, tokenizer: Detokenizer
) -> dict[int, FinishReason]:
    lengths = scheduler.lengths[slots]
    generated = lengths - scheduler.prompt_lengths[slots]
    reasons: dict[int, FinishReason] = {}
    for slot in slots[generated == scheduler.longest_responses[slots]].tolist():
        reasons[slot] = "length"
    if sampling.stop:
        for slot in slots[generated >= sampling.min_new_tokens].tolist():
            response = scheduler.tokens[slot, scheduler.prompt_lengths[slot] : scheduler.lengths[slot]]
            if _ends_in_stop_string(response, sampling, tokenizer):
                reasons[slot] = "stop_string"
    for slot in slots[np.isin(scheduler.tokens[slots, lengths - 1], list(tokenizer.stop_token_ids))].tolist():
        reasons[slot] = "stop_token"
    return reasons


def _ends_in_stop_string(response: Ints, sampling: Sampling, tokenizer: Detokenizer) -> bool:
    # A token is at least a byte. The margin keeps a cut character or a dropped leading space out of the way.
    tail_tokens = max(len(stop.encode()) for stop in sampling.stop) + 4
    return _newest_stop(response[-tail_tokens:], sampling, tokenizer, keep_special=True) is not None


def _text(response: Ints, finish: FinishReason, sampling: Sampling, tokenizer: Detokenizer) -> str:
    """What rewards read: no stop token, and nothing that the last token holds beyond a stop string."""
    if finish == "stop_token":
        return tokenizer.decode(response[:-1])
    text = tokenizer.decode(response)
    if finish == "stop_string" and (stop := _newest_stop(response, sampling, tokenizer, keep_special=False)):
        return text[: stop.end if sampling.keep_stop_string else stop.start]
    return text


class _StopString(NamedTuple):
    end: int
    start: int


def _newest_stop(tokens: Ints, sampling: Sampling, tokenizer: Detokenizer, keep_special: bool) -> _StopString | None:
    """Where in the text the first stop string lies that the last token completes.

    The tokenizers library's DecodeStream cannot serve: it holds back a token that ends inside a character, such as a
    space and the first byte of an emoji, so a response would run on past its stop string.
    """
    text = tokenizer.decode(tokens, keep_special=keep_special)
    present = [stop for stop in sampling.stop if stop in text]
    if not present:
        return None
    old = len(tokenizer.decode(tokens[:-1], keep_special=keep_special).rstrip("\ufffd"))
    starts = {stop: text.find(stop, max(0, old - len(stop) + 1)) for stop in present}
    return min((_StopString(start + len(stop), start) for stop, start in starts.items() if start >= 0), default=None)
