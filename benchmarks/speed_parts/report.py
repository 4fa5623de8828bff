"""The results as Markdown tables and a plot."""

from pathlib import Path
from statistics import median
from typing import Any

from speed_parts.works import OF_PROCESSES, TITLES

Result = dict[str, Any]
Results = dict[str, dict[str, Result]]

PHASES = ("rollout", "reference", "update", "other")
COLOURS = ("#2a78d6", "#eb6834", "#1baf7a", "#9a9a94")


def tables(results: Results) -> str:
    ratios = [["Work", "Paddle RL", "Release", "Ratio", "Peer", "Ratio"], ["---"] * 6]
    header = ["Work", "Side", "Seconds (range)", *map(str.capitalize, PHASES), "Tokens", "Peak GB", "Of matrix peak"]
    details, notes = [header, ["---"] * len(header)], set()
    for name in (name for name in TITLES if results.get(name)):
        sides = results[name]
        title = TITLES[name] + (" (toy size)" if any(result["toy"] for result in sides.values()) else "")
        our_text, our_cost = _headline(name, sides.get("ours"))
        ratios.append([title, our_text])
        for text, cost in (_headline(name, sides.get(side)) for side in ("release", "peer")):
            ratios[-1] += [text, f"{cost / our_cost:.2f}×" if our_cost and cost else ""]
        for side, result in sides.items() if name != "host" else ():
            details.append([name, _label(name, side, result), *_details(result)])
            if "software" in result:
                notes.add(f"{result['software']}; {result['machine']}")
    peaks = [sides["ours"]["matrix_peak"] for sides in results.values() if "matrix_peak" in sides.get("ours", ())]
    if peaks:
        notes.add(f"Matrix peak: {min(peaks) / 1e9:.0f} to {max(peaks) / 1e9:.0f} GFLOP/s, measured before each work")
    blocks = ["\n".join(f"| {' | '.join(row)} |" for row in table) for table in (ratios, details)]
    return "\n\n".join([*blocks, "\n".join(f"- {note}" for note in sorted(notes))])


def _headline(name: str, result: Result | None) -> tuple[str, float | None]:
    """The figure in words, and as a cost to compare."""
    if result is None:
        return "", None
    steps = result["steps"]
    if name == "D":
        rate = median(step["tokens"] / step["seconds"] for step in steps)
        return f"{rate:.0f} tokens/s", 1 / rate
    if name == "accuracy":
        total, reached = sum(step["seconds"] for step in steps), steps[-1].get("accuracy", 0) >= result["goal"]
        text = f"{result['goal']:.0%} {'in' if reached else 'not reached in'} {total:.0f} s ({len(steps)} steps)"
        return text, total if reached else None
    seconds = median(step["seconds"] for step in steps)
    if name == "host":
        on_thread = median(step["on_thread"] for step in steps)
        text = f"{steps[0]['operators']:.0f} calls, {steps[0]['waits']:.0f} waits, {seconds * 1e3:.2f} ms"
        return text + (f" (and {on_thread * 1e3:.2f} ms on a thread)" if on_thread else ""), seconds
    if name == "quickstart":
        before, *_, after = steps[-1]["accuracies"]
        return f"{seconds:.0f} s, {before:.0%} to {after:.0%}", seconds
    return f"{seconds:.1f} s a step", seconds


def _label(name: str, side: str, result: Result) -> str:
    label = {"ours": "Paddle RL", "release": "Release", "peer": "transformers" if name == "D" else "TRL"}[side]
    return label if name in ("D", "quickstart") else f"{label}, {result['micro_batch']}"


def _phases(result: Result) -> list[float]:
    """Of the median step, so that they add up to it."""
    step = sorted(result["steps"], key=lambda step: step["seconds"])[len(result["steps"]) // 2]
    named = [step["phases"].get(phase, 0.0) for phase in PHASES[:-1]]
    return [*named, max(0.0, step["seconds"] - sum(named))]


def _details(result: Result) -> list[str]:
    steps = result["steps"]
    seconds = [step["seconds"] for step in steps]
    rates = [step["operations"] / step["seconds"] for step in steps if "operations" in step]
    return [
        f"{median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f})",
        *(f"{phase:.1f}" for phase in _phases(result)),
        f"{median(step['tokens'] for step in steps):.0f}",
        f"{result['peak_memory'] / 1e9:.2f}",
        f"{median(rates) / result['matrix_peak']:.0%}" if rates else "",
    ]


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [(name, side, result) for name in TITLES for side, result in results.get(name, {}).items()]
    bars = [bar for bar in bars if bar[0] not in OF_PROCESSES]
    if not bars:
        return
    figure = Figure(figsize=(9, 1 + 0.4 * len(bars)), layout="constrained")
    axes = figure.subplots()
    places = [row + 0.6 * list(TITLES).index(name) for row, (name, _, _) in enumerate(bars)]
    ends = [0.0] * len(bars)
    for number, (phase, colour) in enumerate(zip(PHASES, COLOURS, strict=True)):
        widths = [_phases(result)[number] for _, _, result in bars]
        drawn = axes.barh(places, widths, left=ends, color=colour, edgecolor="white", label=phase)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.bar_label(drawn, [f"{end:.1f}" for end in ends], padding=3)
    axes.set_yticks(places, [f"{name}: {_label(name, side, result).split(',')[0]}" for name, side, result in bars])
    axes.set(xlabel="Seconds for the median step (shorter is better)", xlim=(0, max(ends) * 1.08))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PHASES), frameon=False)
    figure.savefig(path, dpi=90)
