"""A plan becomes the script of a job array, whose tasks each run one trial's own script."""

from collections.abc import Sequence
from pathlib import Path

from launcher import __version__
from launcher.planning.directives import format_directives
from launcher.planning.plan import Plan
from launcher.planning.script import job_directives, log_pattern
from launcher.planning.templates import render


def render_array(
    plan: Plan, name: str, folder: Path, size: int, max_parallel: int | None, after: Sequence[str] = ()
) -> str:
    """`folder` links each task's index to its trial. `after` are the sweep's earlier arrays."""
    options = job_directives(plan, name, folder / "job.log")
    options["array"] = f"0-{size - 1}" + (f"%{max_parallel}" if max_parallel else "")
    if max_parallel and after:  # Slurm caps each array by itself
        asked = options.get("dependency") or ""
        # Slurm cannot mix "or" with "and". The first array has waited for such a dependency.
        options["dependency"] = (f"{asked}," if asked and "?" not in asked else "") + ":".join(
            ["afterany", *after]
        )
    options["output"] = f"{log_pattern(folder)}/%a/job.log"
    directives = format_directives(options)
    return render(
        "sweep.sbatch.j2", version=__version__, plan=plan, size=size, folder=folder, directives=directives
    )
