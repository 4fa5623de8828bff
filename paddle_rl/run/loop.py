"""The loop of every method: step, evaluate, record, save, stop."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from paddle_rl.methods import MethodContext, method_class
from paddle_rl.monitoring.diagnosis import CODE_CHANGED
from paddle_rl.parallel.stopping import AgreedStop, Interrupted, agreeing
from paddle_rl.run.progress import Progress
from paddle_rl.run.saving import Saver
from paddle_rl.training.inputs import Inputs

logger = logging.getLogger(__name__)

Callback = Callable[[int, Mapping[str, float]], bool | None]
NON_FINITE_LIMIT = 5


class Loop:
    """Takes the steps that are left of a run, on all ranks together. Only rank 0 has a monitor and callbacks."""

    def __init__(
        self,
        context: MethodContext,
        progress: Progress,
        callbacks: Sequence[Callback],
        saver: Saver,
        *,
        code: dict[str, str],
        in_pipeline: bool,
    ) -> None:
        """`code` has the digests of the user's code in this process."""
        self.inputs = context.inputs
        self.config = context.inputs.config
        self.roles = context.roles
        self.phases = context.phases
        self.monitor = context.monitor
        self.signals = context.signals
        self.progress = progress
        self.callbacks = callbacks
        self.saver = saver
        self.world = self.roles.actor.mesh.world
        self.method = method_class(self.config)(context)
        progress.records = self.method.records()  # a branch begins its own
        self._buffer = self.method.buffer()  # as it was after the last complete step
        self._in_pipeline = in_pipeline
        self._code = code
        self._changes = self._count_changes()  # of the weights, up to the last complete step
        self._ended_by_callback = False
        self._saving = False

    def run(self) -> None:
        with self.signals, closing(self.method):
            try:
                self._take_steps()
                self.save()
            finally:
                self.saver.leave(at_once=True)  # no thread may write on once the folder's lock is given up
            self.method.finish(self.progress.metrics)

    def _take_steps(self) -> None:
        try:
            if self.progress.unrecorded is not None:
                self._close_step()
            while not self._finished():
                self._step(self.progress.step + 1)
                self._close_step()
        except AgreedStop:
            self.save()
            raise
        except BaseException as error:
            second_ctrl_c = isinstance(error, KeyboardInterrupt) and self.signals.received
            if not second_ctrl_c:
                with self.world.watchdog.excused():
                    self.saver.leave(at_once=False)
                self._save_after_error()
            raise

    def save(self, *, in_background: bool = False) -> None:
        with self._saving_phase():
            self.method.sync()
            self.saver.save(self.roles, self.progress, self._buffer, in_background=in_background)

    @contextmanager
    def _saving_phase(self) -> Iterator[None]:
        self._saving = True
        with self.phases("save", measured=False), self.world.watchdog.excused():  # a disk may take any time
            yield
        self._saving = False

    def _save_after_error(self) -> None:
        """Saves the last complete step if that is safe. The error may have come at any point, and on one rank alone."""
        if self._saving or self.progress.step == self.saver.saved_step:
            return
        if self.world.ranks > 1:
            obstacle = "the other ranks may be in the middle of an exchange"
        elif self._count_changes() != self._changes:
            obstacle = f"step {self.progress.step + 1} has already changed the weights"
        else:
            try:
                self.save()
                return
            except Exception as error:  # which must not hide the first
                logger.debug("The save after an error failed.", exc_info=error)
                obstacle = f"that failed too ({error})"
        logger.warning("Step %d could not be saved: %s.", self.progress.step, obstacle)

    def _count_changes(self) -> int:
        return sum(learner.changes for learner in self.roles.learners)

    def _step(self, step: int) -> None:
        start = time.perf_counter()
        metrics = self.method.step(step)
        seconds = time.perf_counter() - start
        tokens = metrics.get("tokens/generated", metrics.get("tokens/trained", 0))
        metrics["time/step"] = seconds
        metrics["tokens/per_second"] = tokens / seconds
        # The stream may have run ahead, so a step's own figures of it come first.
        metrics = self.inputs.prompts.train.metrics() | metrics | self.phases.take_metrics() | self._code_mark()
        # Both are read before `progress` changes, so that an error leaves it at the last step.
        parts = self.inputs.state()
        records = self.method.records()
        self.progress.parts = parts
        self.progress.records = records
        self._buffer = self.method.buffer()
        self.progress.step = step
        self.progress.unrecorded = metrics
        self.progress.code = self._code
        self._changes = self._count_changes()

    def _code_mark(self) -> dict[str, float]:
        return {CODE_CHANGED: 1} if self.progress.changed_code(self._code) else {}

    def _close_step(self) -> None:
        """Evaluate, record and save, as far as each is due."""
        progress = self.progress
        step = progress.step
        self._evaluate_and_record()
        if self.saver.is_writing:
            with self._saving_phase():  # a callback may count on the checkpoints of earlier steps
                self.saver.finish(wait=any(self.world.gather(bool(self.callbacks))))
        received = self._gather_stop_requests()
        if received and not self._finished():
            raise Interrupted(received)
        if any(learner.failures_in_a_row >= NON_FINITE_LIMIT for learner in self.roles.learners):
            raise AgreedStop(
                f"{NON_FINITE_LIMIT} updates in a row had a non-finite gradient; none was applied. Check the rewards' "
                "scale and any loss of your own, or resume from an earlier checkpoint with a lower optimizer.lr."
            )
        if step % self.config.train.save_every == 0 or step == progress.best.step:
            self.save(in_background=not self._finished())

    def _evaluate_and_record(self) -> None:
        """Collective. `progress` changes only at the end, so that a run stopped in here evaluates the step again."""
        progress = self.progress
        step = progress.step
        metrics = dict(progress.unrecorded or {})
        best = replace(progress.best)
        evaluates = self._is_evaluation_due(step)
        if evaluates:
            with self.phases("eval"):
                for name, prompts in self.inputs.prompts.eval.items():
                    metrics |= self.method.evaluate(step, name, prompts)
            metrics |= self.phases.take_metrics() | self._code_mark()
        with agreeing(self.world):
            if evaluates and self.config.train.best:
                best.observe(step, metrics, self.config.train.best)
            if self.monitor and metrics:
                self.monitor.record(step, metrics)
        progress.unrecorded = None
        progress.metrics = metrics
        progress.best = best

    def _is_evaluation_due(self, step: int) -> bool:
        if not self.inputs.prompts.eval:
            return False
        if step in (0, self.inputs.steps):
            return True
        every = self.config.train.eval_every
        if not every:
            return False
        return step % every == 0

    def _gather_stop_requests(self) -> int:
        """Collective. Calls the callbacks and notes if one ends the run. Returns the signal that any rank got, or 0."""
        progress = self.progress
        answers = []
        with agreeing(self.world):
            if progress.metrics:
                answers = [callback(progress.step, progress.metrics) for callback in self.callbacks]
        requests = self.world.gather([self.signals.received, any(answer is True for answer in answers)])
        self._ended_by_callback = progress.step > 0 and any(ended for _, ended in requests)
        # Later stages build on this one, so it must not go on when the pipeline resumes.
        progress.cut_short_of = self.inputs.steps if self._ended_by_callback and self._in_pipeline else None
        return int(max(signal_number for signal_number, _ in requests))

    def _finished(self) -> bool:
        return self._ended_by_callback or is_finished(self.progress, self.inputs)


def is_finished(progress: Progress, inputs: Inputs) -> bool:
    """Whether the run has no step left to take, and its last one is recorded."""
    ended = progress.step >= inputs.steps or progress.best.out_of_patience(inputs.config.train.best)
    return (ended or progress.cut_short_of == inputs.steps) and progress.unrecorded is None
