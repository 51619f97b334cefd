"""What the terminal shows of a sweep."""

import sys
from collections.abc import Mapping
from typing import Annotated, TextIO

import typer

from launcher.cli.attend import announce, until_interrupted
from launcher.cli.output import say
from launcher.cli.sweep_table import show_sweep
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import control
from launcher.runs.sweep.folder import SweepFolder
from launcher.runs.sweep.status import read_sweep
from launcher.runs.sweep.tidy import tidy
from launcher.runs.sweep.watch import SweepNews, TrialLog, watch_trials
from launcher.terminal import printable

MaxParallel = Annotated[int | None, typer.Option(metavar="N", help="Run this many trials at once, at most.")]


def attend_sweep(
    sweep: SweepFolder,
    *,
    wait: bool,
    follow: bool,
    as_json: bool,
    offsets: Mapping[RunFolder, int] | None = None,
) -> None:
    """`offsets` has the resumed trials."""
    job_id = sweep.read_record().job_id
    with until_interrupted(sweep.name, not job_id, lambda: control.cancel(sweep)):
        announce(sweep, job_id, as_json)
        if job_id and not (wait or follow):
            return
        follow_sweep(sweep, (sys.stderr if as_json else sys.stdout) if follow else None, offsets)
    tidy(sweep)  # in case the launcher's Python could not start on the compute nodes
    report = read_sweep(sweep)
    if as_json:
        say(f"{sweep.name}: {report.counts()}")
    else:
        show_sweep(report)
    raise typer.Exit(report.status.shell_code)


def follow_sweep(
    sweep: SweepFolder,
    stream: TextIO | None,
    offsets: Mapping[RunFolder, int] | None = None,
    rank: int | None = None,
) -> None:
    """Say when each trial starts and ends. With a `stream`, the trials' logs go there meanwhile."""
    offsets = offsets or dict.fromkeys(sweep.trials(), 0)
    logs = {run: TrialLog(run, rank, offset) for run, offset in offsets.items()}
    news = SweepNews(sweep, offsets)
    for statuses in watch_trials(list(offsets)):
        if stream:
            for run, status in statuses.items():
                print_log(logs[run], stream, to_the_end=status.ended)
        for line in news.of(statuses):
            say(line)


def print_log(log: TrialLog, stream: TextIO, to_the_end: bool = True) -> None:
    for text in log.read(to_the_end):
        print(printable(text) if stream.isatty() else text, file=stream, flush=True)
