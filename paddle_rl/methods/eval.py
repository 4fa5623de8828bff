"""Evaluation alone: a run of no steps, which writes summary.json."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from paddle_rl.methods.base import MethodContext, evaluation_prefix
from paddle_rl.methods.generating import Generating
from paddle_rl.records import Prompt
from paddle_rl.weights.checkpoint import write_json

logger = logging.getLogger(__name__)


class Evaluation(Generating):
    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        self._sets: dict[str, dict[str, Any]] = {}
        if self.monitor:  # an earlier evaluation's responses are gone by now
            (self.folder / "summary.json").unlink(missing_ok=True)

    def evaluate(self, step: int, name: str, prompts: Sequence[Prompt]) -> dict[str, float]:
        metrics = super().evaluate(step, name, prompts)
        self._sets[name or "eval"] = _nested(metrics, evaluation_prefix(name))
        return metrics

    def finish(self, metrics: Mapping[str, float]) -> None:
        if not self.monitor:
            return
        actor = self.config.actor
        adapter = actor.lora.path if actor.lora else None
        summary = {"format_version": 1, "model": self.config.resume_from or adapter or actor.path, "sets": self._sets}
        write_json(self.folder / "summary.json", summary)
        for name, figures in self._sets.items():
            logger.info("%s: %s", name, _in_words(figures))
            for kind in "source", "level":
                for part, own in figures.get(kind, {}).items():
                    logger.info("  %s %s: %s", kind, part, _in_words(own))
        logger.info("Responses are in %s, and figures in %s", self.folder / "eval", self.folder / "summary.json")


def _nested(metrics: Mapping[str, float], prefix: str) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for key, value in metrics.items():
        name = key.removeprefix(f"{prefix}/")
        if name.startswith("level/"):
            level, _, figure = name.removeprefix("level/").rpartition("/")
            figures.setdefault("level", {}).setdefault(level, {})[figure] = value
        elif name.startswith("source/"):
            _, source, figure = name.split("/", 2)
            figures.setdefault("source", {}).setdefault(source, {})[figure] = value
        else:
            figures[name] = value
    return figures


def _in_words(figures: Mapping[str, Any]) -> str:
    words = [f"{figures['count']} prompts"]
    if "accuracy" in figures:
        words.append(
            "accuracy {accuracy:.1%} (95% interval {accuracy_low:.1%} to {accuracy_high:.1%})".format_map(figures)
        )
    words += [f"{key} {value:.1%}" for key, value in figures.items() if key.startswith("pass@")]
    forms = {"mean": "reward {:.3f}", "format_rate": "format {:.0%}", "length": "{:.0f} tokens"}
    words += [form.format(figures[key]) for key, form in forms.items() if key in figures]
    warnings = {"truncated": "{:.0%} cut off", "unscored": "{} unscored"}
    return ", ".join(words + [form.format(figures[key]) for key, form in warnings.items() if figures.get(key)])


METHOD = Evaluation
