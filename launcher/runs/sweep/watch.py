"""Waiting for a sweep and reading its trials' logs, without wearing out the controller or the file system."""

import time
from collections.abc import Iterable, Iterator, Mapping

from launcher.runs.folder import RunFolder
from launcher.runs.status import CAPPED, Status
from launcher.runs.sweep.folder import SweepFolder
from launcher.runs.sweep.status import trial_status
from launcher.runs.watch import CLOSING_S, LogReader, QueueNews, SparingQueue, is_closing

_REST_PER_LOOK = 10  # a look at a thousand trials on a shared file system takes its time


def watch_trials(trials: list[RunFolder]) -> Iterator[dict[RunFolder, Status]]:
    """The trials that are still going. Each comes once more when it has ended and its log is whole."""
    queue, began, going = SparingQueue(), time.monotonic(), trials
    ended_at: dict[RunFolder, float] = {}
    while going:
        now, statuses, closing = time.monotonic(), {}, set()
        for run in going:
            status = trial_status(run, queue)
            if is_closing(run, status) and now < ended_at.setdefault(run, now) + CLOSING_S:
                closing.add(run)
            else:
                statuses[run] = status
        going = [run for run in going if run in closing or not statuses[run].ended]
        looked_for = time.monotonic() - now
        yield statuses
        if going:
            time.sleep(min(max(0.25 if now - began < 60 else 2, looked_for * _REST_PER_LOOK), 30))


class SweepNews:
    """What is worth a line while trials are watched: why all of them wait, and each start and end."""

    def __init__(self, sweep: SweepFolder, trials: Iterable[RunFolder]) -> None:
        self._params, self._queue = sweep.read_record().trials, QueueNews(sweep.name)
        self._told = dict.fromkeys(trials, "PENDING")

    def of(self, statuses: Mapping[RunFolder, Status]) -> Iterator[str]:
        waiting = [status for status in statuses.values() if status.state == "PENDING"]
        if (
            len(waiting) == len(self._told)
            and waiting[0].reason != CAPPED
            and (news := self._queue.of(waiting[0]))
        ):
            yield news
        for run, status in statuses.items():
            if status.state != self._told[run] and (status.ended or status.state == "RUNNING"):
                self._told[run] = status.state
                words = [f"{key}={value}" for key, value in self._params[int(run.path.name)].items()]
                yield "  ".join([run.name, status.state, *words])


class TrialLog:
    """A trial's log in whole lines, each marked with its number, so that several can share a terminal."""

    def __init__(self, run: RunFolder, rank: int | None = None, offset: int = 0) -> None:
        self._reader, self._mark, self._rest = LogReader(run.log(rank), offset), f"[{run.path.name}] ", ""

    def read(self, to_the_end: bool) -> Iterator[str]:
        for text in self._reader.read():
            *lines, rest = (self._rest + text).split("\n")
            self._rest = _as_last_drawn(rest) + "\r" * rest.endswith("\r")
            if lines:
                yield "\n".join(self._mark + _as_last_drawn(line) for line in lines)
        if to_the_end and self._rest:
            yield self._mark + _as_last_drawn(self._rest)
            self._rest = ""


def _as_last_drawn(line: str) -> str:
    """A progress bar redraws its line after each carriage return."""
    return line.rstrip("\r").rpartition("\r")[2]
