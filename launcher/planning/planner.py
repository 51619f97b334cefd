"""A request and a cluster, or this machine, become a plan."""

from launcher.errors import LaunchError
from launcher.planning import directives, placement
from launcher.planning.cluster import Cluster
from launcher.planning.plan import Plan, Reason
from launcher.planning.ranks import core_budget, hang_timeout, max_requeues, ranks_reason
from launcher.planning.request import Request, validate, validate_units
from launcher.planning.selection import plan_somewhere

MAX_CPU_RANKS = 32


def make_plan(request: Request, cluster: Cluster) -> Plan:
    """The plan for the first partition that can start the job. Raises LaunchError if none can."""
    request = request.over(cluster.defaults)
    _validate(request)
    plan = plan_somewhere(request, cluster)
    for option, required in ("account", cluster.account_required), ("qos", cluster.qos_required):
        if required and option not in dict(plan.directives):
            raise LaunchError(
                f"{cluster.name} needs {'an' if option == 'account' else 'a'} {option} for every job.",
                f'Add --{option} NAME, or put {option} = "NAME" in ~/.config/launch/config.toml.',
            )
    return plan


def make_local_plan(request: Request, cores: int, gpu_ids: list[str]) -> Plan:
    """A plan for `cores` CPUs and the chosen GPUs of this machine. With no GPUs, ranks run on the CPU."""
    _validate(request)
    ranks = placement.spread(request.gpus or 1, request.nodes or 1)
    if not gpu_ids and sum(ranks) > MAX_CPU_RANKS:
        raise LaunchError(
            f"{sum(ranks)} CPU ranks are over the limit of {MAX_CPU_RANKS} for a local run.",
            "Rehearse with fewer --gpus.",
        )
    if request.cpus_per_gpu:
        cores = min(cores, request.cpus_per_gpu * sum(ranks))
    cpus = max(1, cores // len(ranks))
    threads, workers, budget = core_budget(request, cpus, ranks, on_gpu=bool(gpu_ids))
    where = "the least busy here" if gpu_ids else "no GPU here, so the ranks run on the CPU with gloo"
    return Plan(
        local=True,
        cluster="this machine",
        ranks=ranks,
        gpus_per_node=max(ranks) if gpu_ids else 0,
        cpus_per_node=cpus,
        threads=threads,
        workers=workers,
        max_requeues=max_requeues(request),
        hang_timeout_s=hang_timeout(request),
        setup=request.setup or [],
        env=request.env | {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)},
        reasons=[
            Reason("GPUs", str(len(gpu_ids)), where),
            Reason("nodes", str(len(ranks)), "rehearsed on loopback" if len(ranks) > 1 else "this machine"),
            ranks_reason(request, ranks),
            Reason("CPUs", f"{cpus} a node", f"of the {cores} for this run; no time or memory limit is set"),
            budget,
        ],
    )


def _validate(request: Request) -> None:
    validate(request)
    if request.torchrun is False and (request.nodes or 1) > 1:
        raise LaunchError("--no-torchrun runs one process, which cannot span nodes.", "Drop --nodes.")
    # Said here, a typing error is not mistaken for one partition's refusal, nor missed by a rehearsal.
    directives.parse_extra(request.sbatch)
    validate_units(request)
