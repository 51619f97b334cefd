"""Why a job failed, hangs or waits."""

import os
from pathlib import Path

from launcher.diagnose.why.explanation import Explanation
from launcher.diagnose.why.from_log import explain_log, explain_text
from launcher.diagnose.why.from_run import explain_run
from launcher.errors import LaunchError
from launcher.runs.folder import RECORD, RunFolder
from launcher.runs.lookup import find_one_run

__all__ = ["Explanation", "explain", "explain_log", "explain_run", "explain_text"]


def explain(reference: str | None = None) -> Explanation:
    """Explain a log file, or a run by its name, folder or job id. With no reference, the latest run."""
    if reference == "-":
        return explain_log(Path("/dev/stdin"))
    if reference and os.path.exists(reference) and not os.path.isdir(reference):
        run = RunFolder(Path(reference).absolute().parent)
        is_a_runs_log = run.log().name == Path(reference).name and (run.path / RECORD).exists()
        return explain_run(run) if is_a_runs_log else explain_log(Path(reference))
    try:
        run = find_one_run(reference, troubled=True)
    except LaunchError as error:
        if reference is None:
            raise
        if reference.isdigit() and os.path.isfile(log := f"slurm-{reference}.out"):  # not launched by us
            return explain_log(Path(log))
        raise LaunchError(f'"{reference}" is neither a log file nor a run.', error.fix) from None
    return explain_run(run)
