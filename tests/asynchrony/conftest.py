import pytest

from tests.support import ahead
from tests.support.ahead import model  # noqa: F401


@pytest.fixture
def meddling(monkeypatch):
    """`meddling(place, nth, action)` arranges what `ahead.meddle` does in this process, and `meddling()` ends that."""

    def arrange(place=None, nth=0, action=""):
        monkeypatch.setattr(ahead, "calls", dict.fromkeys(ahead.calls, 0))
        for one in ahead.calls:
            monkeypatch.delenv(f"AHEAD_AT_{one}", raising=False)
        if place:
            monkeypatch.setenv(f"AHEAD_AT_{place}", str(nth))
            monkeypatch.setenv("AHEAD_DO", action)

    return arrange
