"""The progress bar, and the lines that say how a run is going."""

import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from paddle_rl.monitoring.files import Row, evaluation_files, read_rows

_STEP_FIELDS = {
    "loss": "loss {:.4g}",
    "accuracy": "accuracy {:.1%}",
    "reward/mean": "reward {:.3f}",
    "reward/accuracy": "accuracy {:.1%}",
    "margin": "margin {:.3g}",
    "distill/kl": "KL to the teacher {:.3g}",
    "policy/kl": "KL {:.3g}",
    "response/length": "length {:.0f}",
    "agent/turns": "turns {:.1f}",
    "tokens/per_second": "{:,.0f} tokens/s",
    "time/step": "{:.1f} s",
}
_EVALUATION_FIELDS = {
    "accuracy": "accuracy {:.1%}",
    "loss": "loss {:.4g}",
    "mean": "reward {:.3f}",
    "format_rate": "well-formed {:.1%}",
    "teacher_logprob": "the teacher's log-probability {:.3g}",
    "length": "length {:.0f}",
}
_ANSWERS_SHOWN = 3


def _fields(row: Row, forms: Mapping[str, str], prefix: str = "") -> list[str]:
    return [form.format(row[prefix + key]) for key, form in forms.items() if row.get(prefix + key) is not None]


def _on_set(name: str | None) -> str:
    return f" on {name}" if name else ""


def evaluation_lines(row: Row) -> list[str]:
    matches = (re.fullmatch(r"eval/(?:([^/]+)/)?(accuracy|mean|loss|teacher_logprob)", key) for key in row)
    lines = []
    for name in dict.fromkeys(match[1] for match in matches if match):
        prefix = f"eval/{name}/" if name else "eval/"
        if fields := _fields(row, _EVALUATION_FIELDS, prefix):
            lines.append(f"Evaluation{_on_set(name)} at step {row['step']}: {', '.join(fields)}")
    return lines


def before_and_after(output_dir: Path) -> list[str]:
    """A few held-out answers of the first and the last evaluation, spread evenly and not picked by their result."""
    lines = []
    for name, files in evaluation_files(output_dir).items():
        first, last = min(files), max(files)
        before, after = ({row["prompt"]: row for row in read_rows(files[step])} for step in (first, last))
        prompts = [prompt for prompt in before if prompt in after]
        if first == last or not prompts:
            continue
        lines.append(f"Held-out answers{_on_set(name)}, before (step {first}) and after (step {last}):")
        stride = max(1, len(prompts) // _ANSWERS_SHOWN)
        for prompt in prompts[::stride][:_ANSWERS_SHOWN]:
            lines.append(f"  {excerpt(after[prompt]['question'])}")
            lines += [f"    before {_answer(before[prompt])}", f"    after  {_answer(after[prompt])}"]
    return lines


def _answer(row: Row) -> str:
    if row.get("is_rewarded") is False:
        return excerpt(row["response"])
    reward = "unscored" if row["reward"] is None else f"{row['reward']:.2f}"
    verdict = {True: "right", False: "wrong", None: reward}[row["correct"]]
    return f"({verdict}) {excerpt(row['response'])}"


def excerpt(text: str) -> str:
    """One line, with both ends of a long text, since an answer comes last."""
    text = " ".join(text.split())
    return text if len(text) <= 200 else f"{text[:115]} ... {text[-80:]}"


class Display:
    def __init__(self, total_steps: int, done: int, progress_bar: bool) -> None:
        self._total, self._done = total_steps, done
        self._durations: deque[float] = deque(maxlen=50)  # wall time, so that saving and evaluating count
        self._last_step_end = time.monotonic()
        self._phase, self._tokens, self._summary = "", 0, ""
        text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="crop"))
        self._bar = Progress(
            BarColumn(12),
            text,
            console=Console(stderr=True, soft_wrap=True),
            disable=not (progress_bar and sys.stderr.isatty()),
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
            transient=True,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=done)

    @property
    def is_live(self) -> bool:
        return not self._bar.disable and self._bar.console.is_interactive

    def start(self) -> None:
        if self.is_live:
            self._bar.start()

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def phase(self, name: str) -> None:
        self._phase, self._tokens = name, 0
        self._update()

    def generated(self, tokens: int) -> None:
        self._tokens += tokens
        self._update()

    def finish_step(self, row: Row) -> str:
        """Moves the bar, and returns the step as a line."""
        now = time.monotonic()
        if row["step"] > self._done:
            self._durations.append((now - self._last_step_end) / (row["step"] - self._done))
        self._last_step_end, self._done = now, row["step"]
        left = []
        if self._durations and self._done < self._total:
            seconds = sum(self._durations) / len(self._durations) * (self._total - self._done)
            left = [f"{timedelta(seconds=round(seconds))} left"]
        brief = {key: _STEP_FIELDS[key] for key in ("loss", "reward/mean", "tokens/per_second")}
        self._summary = "".join(f"  {field}" for field in _fields(row, brief) + left)
        self._update()
        return f"Step {self._done}/{self._total}: {', '.join(_fields(row, _STEP_FIELDS) + left)}"

    def _update(self) -> None:
        doing = self._phase.replace("_", " ")
        if self._tokens:
            doing += f" {self._tokens:,}"
        description = f"{self._done}/{self._total}{self._summary}  {doing}"
        self._bar.update(self._task, completed=self._done, description=description)
