"""Everything that a run shows and records, behind one object on the first rank."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddle_rl.config.logging import LoggingConfig
from paddle_rl.errors import RunStopped
from paddle_rl.monitoring import files
from paddle_rl.monitoring.comparison import compare_steps
from paddle_rl.monitoring.comparison_page import FIGURES, PAGE, write_comparisons
from paddle_rl.monitoring.diagnosis import Diagnoser
from paddle_rl.monitoring.display import Display, before_and_after, evaluation_lines
from paddle_rl.monitoring.files import Row, StepFile
from paddle_rl.monitoring.loggers import check_loggers, open_loggers
from paddle_rl.monitoring.report import read_run_config, write_report
from paddle_rl.records import Episode

logger = logging.getLogger(__name__)

_STEPS_BETWEEN_REMINDERS = 100
_SAMPLES_FOR_LOGGERS = 4


class Monitor:
    """A context manager. Entering it drops what was recorded after `resumed_step`, or everything if that is None.

    `leaked` counts the prompts of each evaluation set that are also trained on, for the report. Without
    `describes_run`, the report keeps the name, length and counts that it had.
    """

    def __init__(
        self,
        output_dir: Path,
        config: LoggingConfig,
        *,
        total_steps: int,
        resumed_step: int | None,
        leaked: Mapping[str, int] | None = None,
        describes_run: bool = True,
    ) -> None:
        check_loggers(config)
        self._output_dir, self._config = output_dir, config
        self._total_steps, self._resumed_step = total_steps, resumed_step
        self._name = config.name or output_dir.resolve().name
        self._leaked, self._describes_run = dict(leaked or {}), describes_run
        self._display = Display(total_steps, resumed_step or 0, config.progress_bar)
        self._diagnoser = Diagnoser()
        self._warned_at: dict[str, int] = {}
        self._latest_samples: list[Row] = []

    def __enter__(self) -> "Monitor":
        with ExitStack() as resources, self._writing():
            run = {"name": self._name, "total_steps": self._total_steps, "leaked": self._leaked}
            if self._describes_run:
                files.write_whole(self._output_dir / "run.json", files.to_line(run))
            self._metrics = StepFile(self._output_dir / "metrics.jsonl", self._resumed_step, one_row_a_step=True)
            resources.callback(self._metrics.close)
            self._samples = StepFile(self._output_dir / "samples.jsonl", self._resumed_step)
            resources.callback(self._samples.close)
            self._drop_stale_files()
            history = list(files.read_rows(self._output_dir / "metrics.jsonl"))
            self._recorded_steps = {row["step"] for row in history}
            for row in history:
                self._diagnoser.examine(row)
            self._loggers = open_loggers(
                self._config,
                self._output_dir,
                name=self._name,
                settings=read_run_config(self._output_dir),
                history=list(filter(self._is_due, history)),
            )
            for one in self._loggers:
                resources.callback(one.close)
            self._display.start()
            resources.callback(self._display.stop)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def warn_of_missing_steps(self, last_step: int, *, branched: bool) -> None:
        """A run that branched off has no rows before its first."""
        first = min(self._recorded_steps, default=last_step + 1 if branched else 1)
        if missing := [step for step in range(max(first, 1), last_step + 1) if step not in self._recorded_steps]:
            steps = f"step {missing[0]}" if len(missing) == 1 else f"{len(missing)} steps from step {missing[0]} on"
            file = self._output_dir / "metrics.jsonl"
            logger.warning("%s has lost the figures of %s. Training does not depend on them.", file, steps)

    def phase(self, name: str) -> None:
        self._display.phase(name)

    def generated(self, tokens: int) -> None:
        """Adds to the tokens shown for the current phase."""
        self._display.generated(tokens)

    def record_samples(self, step: int, episodes: Sequence[Episode]) -> None:
        self._latest_samples = [files.episode_row(step, episode) for episode in episodes]
        with self._writing():
            self._samples.append(self._latest_samples)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Once for each step, after its evaluation. A resumed run may record its first step again."""
        row = json.loads(files.to_line({"step": step, **metrics}))  # as a resumed run will read it
        samples, self._latest_samples = self._latest_samples, []
        with self._writing():
            if step == self._resumed_step:
                self._metrics.keep_until(step - 1)
            self._metrics.append([row])
        line = self._display.finish_step(row)
        if self._is_due(row):
            if step:
                logger.log(logging.DEBUG if self._display.is_live else logging.INFO, "%s", line)
            for line in evaluation_lines(row):
                logger.info("%s", line)
            for one in self._loggers:
                one.write(row, samples[:_SAMPLES_FOR_LOGGERS])
        for diagnosis in self._diagnoser.examine(row):
            if step >= self._warned_at.get(diagnosis.kind, -_STEPS_BETWEEN_REMINDERS) + _STEPS_BETWEEN_REMINDERS:
                self._warned_at[diagnosis.kind] = step
                logger.warning("%s", diagnosis)

    def record_evaluation(self, step: int, name: str, episodes: Sequence[Episode]) -> None:
        lines = (files.to_line(files.episode_row(step, episode)) for episode in episodes)
        with self._writing():
            files.write_whole(files.evaluation_file(self._output_dir, step, name), b"".join(lines))

    def sync(self) -> None:
        """Call before saving a checkpoint, so that no crash leaves one that is ahead of the records."""
        with self._writing():
            self._metrics.sync()
            self._samples.sync()

    def finish(self) -> None:
        """Closes a completed run with a few answers before and after, the verdict on them, and the report."""
        self._display.stop()
        if lines := before_and_after(self._output_dir):
            logger.info("%s", "\n".join(lines))
        if (flat := self._diagnoser.flat()) and flat.kind not in self._warned_at:
            logger.warning("%s", flat)
        report = self._output_dir / "report.html"
        try:
            self._compare_with_start()
            write_report([self._output_dir], report)
        except Exception as error:  # the model is trained, and that must not look like a failed run
            logger.warning("The report was not written: %s", error, exc_info=True)
        else:
            logger.info("Report: %s", report)

    def _compare_with_start(self) -> None:
        if comparisons := compare_steps(self._output_dir):
            for comparison in comparisons:
                logger.info("%s", "\n".join(comparison.lines()))
            logger.info("Comparison: %s", write_comparisons(comparisons, self._output_dir))

    def _is_due(self, row: Row) -> bool:
        step = row["step"]
        return step % self._config.every == 0 or step == self._total_steps or any(k.startswith("eval/") for k in row)

    def _drop_stale_files(self) -> None:
        for name in "report.html", PAGE, FIGURES:
            (self._output_dir / name).unlink(missing_ok=True)
        for by_step in files.evaluation_files(self._output_dir).values():
            for step, file in by_step.items():
                if self._resumed_step is None or step > self._resumed_step:
                    file.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunStopped(
                f"Cannot write to {self._output_dir}: {error.strerror}. Mend that, then run the same command again."
            ) from error
