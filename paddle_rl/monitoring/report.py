"""One self-contained HTML page about one or more runs."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from paddle_rl.errors import UserError
from paddle_rl.monitoring.conversations import speeches
from paddle_rl.monitoring.diagnosis import CODE_CHANGED, Diagnosis, diagnose, diagnose_leak
from paddle_rl.monitoring.files import Row, evaluation_files, read_rows, write_whole

# These keep the page small enough to send, however long the run.
_POINTS = 1000
_SAMPLE_CHARACTERS = 4_000_000
_EVALUATION_PROMPTS = 50
_TEXT_CHARACTERS = 20_000
_NEW_CODE = Diagnosis(
    "code",
    "The run went on with changed code of your own.",
    "Figures before and after the dashed line may not be comparable. train.log names what changed.",
)


def write_report(runs: Sequence[Path], file: Path) -> None:
    data = [_run_data(folder) for run in runs for folder in _run_folders(run)]
    names = [run["name"] for run in data]
    for run in data:
        folder = run.pop("folder")
        if names.count(run["name"]) > 1:
            run["name"] = folder
    page, style, script = (
        resources.files("paddle_rl.monitoring").joinpath(f"report.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    # The page's policy lets only this one script run, and the data goes in last and holds no "<".
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    payload = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    for name, text in ("digest", digest), ("style", style), ("script", script), ("data", payload):
        page = page.replace(f"@{name}@", text)
    try:
        write_whole(file, page.encode())
    except OSError as error:
        raise UserError(f"Cannot write the report to {file}: {error.strerror}. Choose another file.") from error


def read_run_config(run: Path) -> dict[str, Any]:
    """The run's config as dotted keys, without rows of data."""
    file = run / "config.yaml"
    if not file.is_file():
        return {}
    try:
        config = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML. Mend or remove it.") from error
    return _flatten(config, "") if isinstance(config, dict) else {}


def _flatten(value: Any, key: str) -> dict[str, Any]:
    if key.endswith(".rows") and isinstance(value, list):
        return {key: f"{len(value)} rows"}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    parts = (_flatten(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
    return {name: item for part in parts for name, item in part.items()}


def _run_folders(path: Path) -> list[Path]:
    """The run itself, or the runs in it, such as the stages of a pipeline."""
    if (path / "metrics.jsonl").is_file():
        return [path]
    if folders := sorted(file.parent for pattern in ("*", "*/*") for file in path.glob(f"{pattern}/metrics.jsonl")):
        return folders
    raise UserError(f"{path} holds no metrics.jsonl. Name the output_dir of a run.")


def _run_data(folder: Path) -> dict[str, Any]:
    rows = list(read_rows(folder / "metrics.jsonl"))
    try:
        about = json.loads((folder / "run.json").read_bytes()) if (folder / "run.json").is_file() else {}
    except ValueError as error:
        raise UserError(f"{folder / 'run.json'} is damaged. Remove it.") from error
    findings = [("Data", diagnose_leak(name, count)) for name, count in about.get("leaked", {}).items()]
    for first, last, diagnosis in diagnose(rows, has_ended=bool(rows) and rows[-1]["step"] == about.get("total_steps")):
        findings.append((f"Step {first}" if first == last else f"Steps {first}–{last}", diagnosis))
    code_changes = [row["step"] for row in rows if row.get(CODE_CHANGED)]
    findings += [(f"Step {step}", _NEW_CODE) for step in code_changes]
    series: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for key, value in row.items():
            if key not in ("step", CODE_CHANGED) and isinstance(value, int | float):
                series.setdefault(key, []).append((row["step"], value))
    return {
        "name": about.get("name", folder.resolve().name),
        "folder": str(folder),
        "steps": rows[-1]["step"] if rows else 0,
        "totalSteps": about.get("total_steps"),
        "codeChanges": code_changes,
        "series": {key: _thinned(points) for key, points in series.items()},
        "ends": {key: _ends([value for _, value in series[key]]) for key in series.keys() & {"reward/mean", "loss"}},
        "totals": {
            key: sum(v for _, v in points) for key, points in series.items() if key.startswith(("time/", "tok"))
        },
        "peaks": {key: max(v for _, v in points) for key, points in series.items() if key.startswith("memory/")},
        "findings": [{"when": when, "finding": one.finding, "remedy": one.remedy} for when, one in findings],
        "settings": {key: str(value) for key, value in read_run_config(folder).items()},
        "samples": _training_groups(folder / "samples.jsonl"),
        "evaluations": {name: _evaluation_groups(files) for name, files in evaluation_files(folder).items()},
    }


def _ends(values: list[float]) -> tuple[float, float]:
    """The means of the first and the last tenth, since single steps are noisy."""
    tenth = math.ceil(len(values) / 10)
    return fmean(values[:tenth]), fmean(values[-tenth:])


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The first and last points, and between them the lowest and highest of each stretch, so that spikes survive."""
    if len(points) > _POINTS:
        width = math.ceil(2 * len(points) / _POINTS)
        stretches = (points[start : start + width] for start in range(0, len(points), width))
        extremes = {pick(one, key=lambda point: point[1]) for one in stretches for pick in (min, max)}
        points = sorted({points[0], *extremes, points[-1]})
    return [(step, float(f"{value:.6g}")) for step, value in points]


def _training_groups(file: Path) -> list[Row]:
    """The groups of every step, or in a long run of every n-th one and the last."""
    stride = 1 + (file.stat().st_size // _SAMPLE_CHARACTERS if file.is_file() else 0)
    steps: list[dict[Any, list[Row]]] = []
    current, count = None, 0
    for row in read_rows(file):
        if row["step"] != current:
            if steps and (count - 1) % stride:
                steps.pop()
            steps.append({})
            current, count = row["step"], count + 1
        steps[-1].setdefault(row.get("group", row.get("prompt")), []).append(row)
    return [_group(rows) for groups in steps for rows in groups.values()]


def _evaluation_groups(files: dict[int, Path]) -> list[Row]:
    """For some prompts, the first and the last evaluation's responses."""
    groups: dict[str, list[Row]] = {}
    for step in sorted({min(files), max(files)}):
        for row in read_rows(files[step]):
            groups.setdefault(row.get("prompt", ""), []).append(row)
    stride = max(1, len(groups) // _EVALUATION_PROMPTS)
    return [_group(rows) for rows in list(groups.values())[::stride][:_EVALUATION_PROMPTS]]


def _group(rows: list[Row]) -> Row:
    shown = ("step", "reward", "parts", "correct", "tokens", "finish", "ending", "error")
    return {
        **{key: rows[0].get(key) for key in ("step", "level")},
        **{key: clipped(rows[0].get(key)) for key in ("prompt", "question", "label")},
        "responses": [{**_said(row), **{key: row.get(key) for key in shown}} for row in rows],
    }


def _said(row: Row) -> Row:
    if "messages" not in row:
        return {"text": clipped(row.get("response"))}
    return {"speeches": [one._replace(text=clipped(one.text) or "")._asdict() for one in speeches(row)]}


def clipped(text: str | None) -> str | None:
    if text is None or len(text) <= _TEXT_CHARACTERS:
        return text
    half = _TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
