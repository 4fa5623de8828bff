"""What a check is, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


class Failed(Exception):
    """What a check found wrong."""


class Skipped(Exception):
    """Why a check does not apply here."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]  # returns what it measured
    remedy: str
    collective: bool = False  # ranks run it together, and not each for its own device


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str
    remedy: str | None = None
    seconds: float = 0.0

    def __str__(self) -> str:
        line = f"{self.status.upper()}  {self.name}: {self.detail}"
        return f"{line.removesuffix('.')}. {self.remedy}" if self.remedy else line
