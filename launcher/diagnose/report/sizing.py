"""A better-fitting request for next time.

Too much is only worth a word if the user chose it: the defaults are a GPU's fair share, which nobody else
could have used. And only a completed run shows all that a job needs.
"""

import math
from collections.abc import Iterator

from launcher.diagnose.report.advice import Advice
from launcher.diagnose.report.measured import Measured, steady
from launcher.units import format_duration, plural, rough_duration, rough_size


def fit_memory(run: Measured) -> Iterator[Advice]:
    limit, peak = run.plan.memory_mb, max((node.peak("memory_mb") for node in run.nodes), default=0)
    if not limit or not peak:
        return
    better = math.ceil(peak * 1.5 / 1024) + 1  # torchrun, the monitor and peaks between samples
    finding = f"A node used at most {rough_size(peak)} of the {rough_size(limit)} asked for."
    if peak > 0.9 * limit:
        yield Advice("fit-mem", finding, f"That is close to being killed. Next time: --mem {better}G")
    elif _can_shrink(run, run.record.request.mem) and limit >= max(2 * better, better + 8) * 1024:
        yield Advice("fit-mem", finding, f"A smaller job starts sooner. Next time: --mem {better}G")


def fit_cpus(run: Measured) -> Iterator[Advice]:
    asked = run.record.request.cpus_per_gpu
    if not asked or not _can_shrink(run, asked):
        return
    loads = sorted(sample["cpu"] for node in steady(run.nodes) for sample in node.samples)
    used = loads[len(loads) * 9 // 10] / max(run.plan.ranks)
    better = math.floor(used * 1.5) + 2
    if asked >= max(2 * better, better + 4):
        finding = (
            f"Nine tenths of the time, a GPU's rank used {used:.1f} of its {plural(asked, 'core')} or less."
        )
        yield Advice("fit-cpus", finding, f"A smaller job starts sooner. Next time: --cpus-per-gpu {better}")


def fit_time(run: Measured) -> Iterator[Advice]:
    if not run.plan.minutes or run.status.state != "COMPLETED":
        return
    limit, better = run.plan.minutes * 60, math.ceil(run.seconds * 1.5 / 900) * 900
    finding = f"It ran for {rough_duration(run.seconds)}, with a limit of {format_duration(limit)}."
    if len(run.spans) == 1 and run.seconds > 0.9 * limit:
        yield Advice("fit-time", finding, f"That was close. Next time: --time {format_duration(better)}")
    elif _can_shrink(run, run.record.request.time) and limit >= max(3 * better, better + 3600):
        yield Advice(
            "fit-time", finding, f"A shorter job starts sooner. Next time: --time {format_duration(better)}"
        )


def _can_shrink(run: Measured, asked: object) -> bool:
    return bool(asked) and run.status.state == "COMPLETED" and bool(steady(run.nodes))


RULES = [fit_memory, fit_cpus, fit_time]
