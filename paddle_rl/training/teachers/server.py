"""A teacher behind vLLM's completions route, which gives the log-probabilities of a prompt's token ids."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.schema import Config
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.kernels.divergence import NO_TOKEN
from paddle_rl.parallel.stopping import agreeing
from paddle_rl.parallel.world import World
from paddle_rl.records import Episode, EpisodeSummary, SharedVocabulary, TokenPath
from paddle_rl.rewards.base import excerpt, is_finite_number
from paddle_rl.rewards.http import BadReply, FinalReply, JsonClient
from paddle_rl.rewards.pool import CallFailed
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.training.teachers.base import Scored, Teacher

logger = logging.getLogger(__name__)

MAX_REPLY_BYTES = 2**29  # about 80 bytes for each of k tokens at each place
_LOWEST_LOGPROB = -100.0  # vLLM sends -9999 for minus infinity
_PROBE_TEXT = "Ann's 12345 APPLES,  cost $6.70!\n\n\tx = f(y); 你好，世界"


class ServerTeacher(Teacher):
    def __init__(self, config: Config, tokenizer: Tokenizer, world: World) -> None:
        stops = tuple(sorted(tokenizer.stop_token_ids)) if len(tokenizer.stop_token_ids) > 1 else ()
        super().__init__(config.distill, SharedVocabulary(tokenizer.vocab_size, stops))
        self._tokenizer, self._world = tokenizer, world
        self._model = {"model": config.teacher.model} if config.teacher.model else {}
        # The sampled form too asks for the likeliest token, which is how the teacher would stop.
        self._listed = config.distill.top_k if config.distill.form == "top_k" else 1
        http = config.teacher.http
        roots = [url.rstrip("/").removesuffix("/v1") for url in http.urls]
        self._completions = JsonClient(http, [f"{root}/v1/completions" for root in roots], "teacher", MAX_REPLY_BYTES)
        self._tokenize = JsonClient(http, [f"{root}/tokenize" for root in roots], "teacher")
        self._loop = BackgroundLoop("teacher", self._disconnect)
        self._other_stops: set[int] = set()  # those that have been reported

    def score(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> None:
        own = [exchange.held[episode] for episode in episodes if episode in exchange.held]
        with self._world.watchdog.excused(), agreeing(self._world):
            try:
                self._loop.submit(self._score_all(own)).result()
            except CallFailed as failure:
                raise RunStopped(f"The teacher at {failure}. Mend the server, then run the same command.") from None

    async def _score_all(self, episodes: Sequence[Episode]) -> None:
        async def score(episode: Episode) -> None:
            asked = (
                self._completions.post(self._body(path), partial(self._read, path)) for path in episode.sample.paths
            )
            self._attach(episode, Scored.joined(await asyncio.gather(*asked)))

        await asyncio.gather(*map(score, episodes))

    def probe(self) -> None:
        """Raises UserError unless the server gives log-probabilities, and numbers its tokens as the student does."""
        text = _PROBE_TEXT + "".join(self._tokenizer.markers[:32])
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        path = TokenPath.of(ids[:1], ids[1:8])
        try:
            self._loop.submit(self._completions.probe(self._body(path), partial(self._read, path))).result()
            body = {**self._model, "prompt": text, "add_special_tokens": False}
            theirs = self._loop.submit(self._tokenize.probe(body, _read_tokens)).result()
        except UserError as error:
            raise UserError(f"teacher.url: {error}") from None
        if not theirs:
            logger.warning("The teacher has no /tokenize route, so nothing shows that its token ids are the student's.")
        elif theirs != ids.tolist():
            raise UserError(
                "teacher.url: the server gives a text other token ids than the student's tokenizer does, so it would "
                "misread the student's. Serve a model with the same tokenizer."
            )

    def _known_ids(self, path: TokenPath) -> list[int]:
        """A drawn id in the student's padding would be refused."""
        return np.minimum(path.token_ids, self.vocabulary.size - 1).tolist()

    def _body(self, path: TokenPath) -> dict[str, Any]:
        return {**self._model, "prompt": self._known_ids(path), "max_tokens": 1, "prompt_logprobs": self._listed}

    def _read(self, path: TokenPath, status: int, reply: dict[str, Any]) -> Scored:
        if status != 200:
            raise BadReply(f"HTTP {status}")
        ids, places = self._known_ids(path), np.flatnonzero(path.train_mask)
        match reply:
            case {"choices": [{"prompt_logprobs": list(by_place)}]} if len(by_place) == len(ids):
                pass
            case _:
                raise FinalReply(f"the reply has no 'prompt_logprobs' for each of {len(ids)} tokens: {excerpt(reply)}")
        logprobs = np.zeros(len(places), np.float32)
        top_ids = np.full((len(places), self._listed), NO_TOKEN)
        top_logprobs = np.zeros(top_ids.shape, np.float32)
        for row, place in enumerate(places):
            listed = _listed_logprobs(by_place[place], ids[place], min(self._listed, self.vocabulary.size))
            likeliest = sorted(listed, key=listed.__getitem__, reverse=True)[: self._listed]
            logprobs[row] = self._logprob_of(ids[place], listed, likeliest[0])
            known = [token for token in likeliest if token < self.vocabulary.size]  # the others count as the tail
            top_ids[row, : len(known)], top_logprobs[row, : len(known)] = known, [listed[token] for token in known]
        return Scored(logprobs, top_ids, top_logprobs) if self.config.form == "top_k" else Scored(logprobs)

    def _logprob_of(self, token: int, listed: dict[int, float], likeliest: int) -> float:
        stops = self._tokenizer.stop_token_ids
        if token not in stops:
            return listed[token]
        if likeliest not in stops | self._other_stops and listed[likeliest] > np.log(0.5):
            text = self._tokenizer.decode([likeliest], keep_special=True)
            if text in self._tokenizer.markers:
                self._other_stops.add(likeliest)
                logger.warning(
                    "Where the student stops, the teacher would write %s. If that ends its replies, add it to "
                    "teacher.stop_tokens, or the student will learn not to stop.",
                    text,
                )
        return float(np.logaddexp.reduce([logprob for one, logprob in listed.items() if one in stops]))

    async def _disconnect(self) -> None:
        await self._completions.close()
        await self._tokenize.close()

    def close(self) -> None:
        self._loop.close()


def _listed_logprobs(entries: Any, token: int, at_least: int) -> dict[int, float]:
    """One place of a reply: the prompt's own token, and the likeliest ones."""
    try:
        listed = {int(one): entry["logprob"] for one, entry in entries.items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        listed = {}
    is_sound = all(one >= 0 and is_finite_number(logprob) and logprob <= 1e-4 for one, logprob in listed.items())
    if token not in listed or len(listed) < at_least or not is_sound:
        raise FinalReply(f"the log-probabilities of token {token} and the {at_least} likeliest are {excerpt(entries)}")
    return {one: max(logprob, _LOWEST_LOGPROB) for one, logprob in listed.items()}


def _read_tokens(status: int, reply: dict[str, Any]) -> list[Any]:
    """Empty if the server has no such route."""
    tokens = reply.get("tokens")
    if status in (404, 405):
        return []
    if status != 200 or not isinstance(tokens, list):
        raise BadReply(f"the reply has no 'tokens': {excerpt(reply)}")
    return tokens
