"""A sweep's trials on the terminal."""

from launcher.cli.output import say, show, show_details, show_table
from launcher.runs.sweep import overview
from launcher.runs.sweep.status import SweepReport


def show_sweep(report: SweepReport) -> None:
    """The summary comes last, where it stays in sight below a long table."""
    show_table(*overview.as_table(report))
    show("")
    show_details(overview.details(report))
    for warning in overview.warnings(report):
        say(warning, "warning")
