"""What the terminal shows of a sweep."""

import sys
from collections.abc import Mapping
from typing import Annotated, TextIO

import typer

from launcher.cli.attend import end_with_the_terminal, short_path
from launcher.cli.output import say, show, show_json
from launcher.cli.sweep_table import show_sweep
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import control
from launcher.runs.sweep.folder import SweepFolder
from launcher.runs.sweep.status import read_sweep
from launcher.runs.sweep.tidy import tidy
from launcher.runs.sweep.watch import TrialLog, watch_trials
from launcher.terminal import printable

_CAPPED = "JobArrayTaskLimit"
MaxParallel = Annotated[int | None, typer.Option(metavar="N", help="Run this many trials at once, at most.")]


def attend_sweep(
    sweep: SweepFolder,
    *,
    wait: bool,
    follow: bool,
    as_json: bool,
    offsets: Mapping[RunFolder, int] | None = None,
) -> None:
    """A local sweep ends with the terminal; one on Slurm outlives it. `offsets` has the resumed trials."""
    job_id = sweep.read_record().job_id
    if not job_id:
        end_with_the_terminal()
    try:
        _announce(sweep, job_id, as_json)
        if job_id and not (wait or follow):
            return
        follow_sweep(sweep, (sys.stderr if as_json else sys.stdout) if follow else None, offsets)
    except (KeyboardInterrupt, BrokenPipeError):
        if not job_id:
            control.cancel(sweep)
        fate = f"goes on. To end it: launch cancel {sweep.name}" if job_id else "is cancelled."
        say(f"\n{sweep.name} {fate}")
        raise typer.Exit(130) from None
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
    offsets, params = offsets or dict.fromkeys(sweep.trials(), 0), sweep.read_record().trials
    logs = {run: TrialLog(run, rank, offset) for run, offset in offsets.items()}
    told = dict.fromkeys(offsets, "PENDING")
    queued_because = None
    for statuses in watch_trials(list(offsets)):
        reasons = [status.reason for status in statuses.values() if status.state == "PENDING"]
        if reasons and len(reasons) == len(offsets) and reasons[0] not in (queued_because, None, _CAPPED):
            queued_because = reasons[0]
            say(f"{sweep.name} is waiting in the queue ({queued_because}).")
        for run, status in statuses.items():
            if stream:
                print_log(logs[run], stream, to_the_end=status.ended)
            if status.state != told[run] and (status.ended or status.state == "RUNNING"):
                told[run] = status.state
                words = [f"{key}={value}" for key, value in params[int(run.path.name)].items()]
                say("  ".join([run.name, status.state, *words]))


def print_log(log: TrialLog, stream: TextIO, to_the_end: bool = True) -> None:
    for text in log.read(to_the_end):
        print(printable(text) if stream.isatty() else text, file=stream, flush=True)


def _announce(sweep: SweepFolder, job_id: str | None, as_json: bool) -> None:
    name, folder = sweep.name, short_path(sweep.path)
    if as_json:
        show_json({"run": name, "dir": str(sweep.path), "job_id": job_id})
    elif job_id:
        show(f"Submitted {name} as job {job_id}, in {folder}")
        say(f"  launch status {name}    launch logs {name}/0 -f    launch cancel {name}")
    else:
        say(f"Started {name} in {folder}. To read along: launch logs {name} -f")
