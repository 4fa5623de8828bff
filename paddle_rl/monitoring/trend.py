"""A straight line through a metric over the steps, at a cost that does not grow with the run."""

import math


class Trend:
    def __init__(self) -> None:
        self.count = 0
        self.mean = self._mean_step = self._first_step = self._last_step = 0.0
        self._step_squares = self._products = self._squares = 0.0  # around the means, as Welford updates them
        self._jumps = self._last_value = 0.0  # the squared differences of neighbours

    def add(self, step: float, value: float) -> None:
        self._jumps += (value - self._last_value) ** 2 if self.count else 0.0
        self._last_value = value
        self.count += 1
        self._first_step, self._last_step = step if self.count == 1 else self._first_step, step
        from_step, from_mean = step - self._mean_step, value - self.mean
        self._mean_step += from_step / self.count
        self.mean += from_mean / self.count
        self._step_squares += from_step * (step - self._mean_step)
        self._products += from_step * (value - self.mean)
        self._squares += from_mean * (value - self.mean)

    @property
    def change(self) -> float:
        """Along the line, from the first step to the last."""
        return self._slope * (self._last_step - self._first_step)

    @property
    def noise(self) -> float:
        """The standard error of `change`. It needs three steps."""
        unexplained = max(0.0, self._squares - self._slope * self._products) / (self.count - 2)
        return math.sqrt(unexplained / (self._step_squares or 1)) * (self._last_step - self._first_step)

    @property
    def persistence(self) -> float:
        """Von Neumann's test for any movement, also out and back, in standard errors. Noise gives about 0."""
        return (1 - self._jumps / (2 * self._squares)) * math.sqrt(self.count) if self._squares else 0.0

    @property
    def _slope(self) -> float:
        return self._products / (self._step_squares or 1)
