"""Rejection sampling: the best responses go to selected.jsonl, as data for SFT. A checkpoint vouches for that file."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_rl.errors import UserError
from paddle_rl.methods.base import MethodContext
from paddle_rl.methods.generating import Generating
from paddle_rl.monitoring.files import StepFile, read_rows, to_line
from paddle_rl.parallel.stopping import agreeing
from paddle_rl.records import Episode, EpisodeSummary, Prompt
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.weights.checksums import digest

logger = logging.getLogger(__name__)

SELECTION_FILE = "selected.jsonl"
_NATURAL_ENDS = ("answer", "environment")


class RejectionSampling(Generating):
    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        path = self.folder / SELECTION_FILE
        self._file = StepFile(path, context.resumed_step) if self.monitor else None
        self._tally = _tally(read_rows(path) if self._file else ())

    def step(self, step: int) -> dict[str, float]:
        exchange, config = EpisodeExchange(self.world), self.config.rollout
        (own_round,) = self.generation.rounds(range(step, step + 1), step - 1).rounds
        drawn = own_round.into(exchange)

        chosen = self._choose(drawn, exchange)
        rows = [self._row(step, episode) for episode in exchange.fetch(chosen, [0])]
        with agreeing(self.world):
            if self._file:
                self._file.append(rows)
                self._tally = _tally(rows, self._tally)

        answered = len({episode.group for episode in chosen})
        metrics = {"selection/kept": len(chosen), "selection/prompts": answered / config.prompts_per_step}
        metrics["tokens/generated"] = own_round.metrics["tokens/generated"]
        return self.record_samples(step, drawn, exchange) | metrics

    def evaluate(self, step: int, name: str, prompts: Sequence[Prompt]) -> dict[str, float]:
        """`holdout` only keeps rows out here: the model does not change."""
        return {}

    def _choose(self, drawn: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> list[EpisodeSummary]:
        """Collective. The best different responses of each group, chosen by the rank that has the group's texts."""
        selection = self.config.selection
        ranked = sorted(drawn, key=lambda episode: (episode.group, -(episode.score.value or 0)))
        places: defaultdict[int, dict[str, int]] = defaultdict(dict)  # in `ranked`, by group and text
        for place, episode in enumerate(ranked):
            score = episode.score
            if episode not in exchange.held or score.value is None or score.correct is False:
                continue
            sample = exchange.held[episode].sample
            if sample.activity and (sample.activity.malformed_calls or sample.activity.ending not in _NATURAL_ENDS):
                continue
            text = repr(sample.dialogue.messages) if sample.dialogue else sample.text
            is_good_enough = selection.min_reward is None or score.value >= selection.min_reward
            if is_good_enough and episode.finish != "length" and text.strip():
                places[episode.group].setdefault(text, place)
        own = [place for by_text in places.values() for place in list(by_text.values())[: selection.keep]]
        return [ranked[place] for place in sorted(place for share in self.world.gather(own) for place in share)]

    def _row(self, step: int, episode: Episode) -> dict[str, Any]:
        prompt, response = episode.sample.prompt, episode.sample.prompt.prefill + episode.sample.text
        arguments = dict(prompt.template_arguments)
        if dialogue := episode.sample.dialogue:
            arguments.pop("tools", None)
            given, played = dialogue.messages[: dialogue.prompt_messages], dialogue.messages[dialogue.prompt_messages :]
            given = [{**one, "weight": 0} if one["role"] == "assistant" else one for one in given]
            while played[-1]["role"] != "assistant":  # nothing is learnt from what answered the last reply
                played = played[:-1]
            cells = {"messages": [*given, *played], "tools": dialogue.tools, "chat_template_kwargs": arguments}
            return {"step": step, **{name: one for name, one in cells.items() if one}, "reward": episode.score.value}
        # Without a chat template, `src` keeps the text plain for SFT.
        asked: dict[str, Any] = {"src": prompt.text.removesuffix(prompt.prefill)}
        if prompt.messages:
            asked = {
                "prompt": prompt.messages,
                "tools": arguments.pop("tools", None),
                "chat_template_kwargs": arguments,
            }
        asked = {column: cell for column, cell in asked.items() if cell}
        return {"step": step, **asked, "response": response, "reward": episode.score.value}

    def records(self) -> dict[str, Any]:
        return {SELECTION_FILE: self._tally}

    @staticmethod
    def check_records(folder: Path, step: int, records: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        path = folder / SELECTION_FILE
        found = _tally(row for row in read_rows(path) if row["step"] <= step)
        expected = records.get(SELECTION_FILE)
        if expected is None:  # a checkpoint of version 1 has only the metrics to go by
            earlier = [row for row in read_rows(folder / "metrics.jsonl") if row["step"] < step]
            counted = sum(row.get("selection/kept", 0) for row in [*earlier, metrics])
            expected = {**found, "rows": max(counted, found["rows"])}
        if found == expected:
            return
        if not path.exists():
            fault = "is missing, with"
        elif found["rows"] < expected["rows"]:
            fault = f"has {found['rows']} of"
        else:
            fault = "no longer holds"
        raise UserError(
            f"{path} {fault} the {expected['rows']} responses that were selected up to step {step}. Restore it, or "
            "select again with overwrite=true. To train on an edited selection, edit a copy."
        )

    @staticmethod
    def check_result(folder: Path) -> None:
        if next(read_rows(folder / SELECTION_FILE), None) is None:
            raise UserError(
                f"Rejection sampling kept no response; samples.jsonl in {folder} shows some. Raise "
                "rollout.samples_per_prompt or rollout.max_new_tokens, or lower selection.min_reward, and run it "
                "again with 'overwrite'."
            )
        logger.info("The selected responses are in %s", folder / SELECTION_FILE)

    def sync(self) -> None:
        super().sync()
        if self._file:
            self._file.sync()

    def close(self) -> None:
        super().close()
        if self._file:
            self._file.close()


def _tally(rows: Iterable[Mapping[str, Any]], before: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The count and the checksum of these rows, after those that `before` is the tally of."""
    count, checksum = (before["rows"], before["checksum"]) if before else (0, "")
    for row in rows:
        count, checksum = count + 1, digest([checksum, to_line(row).decode()])
    return {"rows": count, "checksum": checksum}


METHOD = RejectionSampling
