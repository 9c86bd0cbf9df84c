"""The variables that place each process of a script in kvproof's own job: one node, on loopback, a task for each rank.

torchrun's are always set. Inside a scheduler's job a script may read the scheduler's first, so those are restated too.
"""

from collections.abc import Mapping

from kvproof.execution.jobs import outside_any_job

_HOST = "127.0.0.1"
# For each launcher, its variables by what they must say.
_TORCHRUN = {
    "{rank}": "RANK LOCAL_RANK ROLE_RANK",
    "{world}": "WORLD_SIZE LOCAL_WORLD_SIZE ROLE_WORLD_SIZE",
    "0": "GROUP_RANK TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS",
    "1": "GROUP_WORLD_SIZE",
    "kvproof": "TORCHELASTIC_RUN_ID ROLE_NAME",
    _HOST: "MASTER_ADDR",
    "29500": "MASTER_PORT",
}
_SLURM = {
    "{rank}": "SLURM_PROCID SLURM_LOCALID",
    "{world}": "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_STEP_NUM_TASKS "
    "SLURM_STEP_TASKS_PER_NODE SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE",
    "{ranks}": "SLURM_GTIDS SLURM_STEP_GPUS",
    "0": "SLURM_NODEID SLURM_STEPID SLURM_STEP_ID",
    "1": "SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_STEP_NUM_NODES",
    _HOST: "SLURM_NODELIST SLURM_JOB_NODELIST SLURM_STEP_NODELIST SLURM_LAUNCH_NODE_IPADDR SLURM_SRUN_COMM_HOST",
}
_SCHEDULERS = (
    _SLURM,
    {
        "{rank}": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_NODE_RANK",
        "{world}": "OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE OMPI_UNIVERSE_SIZE",
    },
    {"{rank}": "PMI_RANK MPI_LOCALRANKID", "{world}": "PMI_SIZE MPI_LOCALNRANKS"},
    {
        "{rank}": "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_LOCAL_RANK",
        "{world}": "MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_SIZE",
    },
    {"{rank}": "JSM_NAMESPACE_RANK JSM_NAMESPACE_LOCAL_RANK", "{world}": "JSM_NAMESPACE_SIZE JSM_NAMESPACE_LOCAL_SIZE"},
    {"{rank}": "PALS_RANKID PALS_LOCAL_RANKID", "{world}": "PALS_LOCAL_SIZE"},
    {"{rank}": "FLUX_TASK_RANK FLUX_TASK_LOCAL_ID", "{world}": "FLUX_JOB_SIZE"},
    # Kubernetes and Kubeflow number pods, which are nodes.
    {"0": "NODE_RANK"},
    {"0": "JOB_COMPLETION_INDEX"},
    {
        "0": "PET_NODE_RANK",
        "1": "PET_NNODES",
        "{world}": "PET_NPROC_PER_NODE",
        _HOST: "PET_MASTER_ADDR",
        "29500": "PET_MASTER_PORT",
    },
)


def _by_name(launcher: Mapping[str, str]) -> dict[str, str]:
    return {name: value for value, names in launcher.items() for name in names.split()}


def _restated(outer: Mapping[str, str]) -> dict[str, str]:
    """A scheduler is present if one of its variables is. Slurm's batch step may set none but the job's number."""
    present = [each for each in _SCHEDULERS if _by_name(each).keys() & outer.keys()]
    if "SLURM_JOB_ID" in outer:
        present.append(_SLURM)
    return {name: value for each in (_TORCHRUN, *present) for name, value in _by_name(each).items()}


def variables(outer: Mapping[str, str], *, rank: int, world: int) -> dict[str, str]:
    """Return what to set for one process, given kvproof's own variables."""
    ranks = ",".join(map(str, range(world)))
    return {name: value.format(rank=rank, world=world, ranks=ranks) for name, value in _restated(outer).items()}


def variables_for_launcher(*, world: int) -> dict[str, str]:
    """Return what to set for a process that starts the ranks itself. It is no rank, and no task of a scheduler."""
    return {"WORLD_SIZE": str(world), "MASTER_ADDR": _HOST, "MASTER_PORT": _by_name(_TORCHRUN)["MASTER_PORT"]}


def changes(outer: Mapping[str, str], *, as_ranks: bool) -> list[str]:
    """Say what the script saw changed, of the job in which kvproof itself runs."""
    given = (_restated(outer) if as_ranks else variables_for_launcher(world=1)).keys()
    changed = sorted(name for name in given if name in outer or name not in _by_name(_TORCHRUN))
    removed = sorted(outer.keys() - outside_any_job(outer).keys() - given)
    said = []
    if changed:
        said.append(f"these variables described kvproof's own job, on one node: {', '.join(changed)}")
    if removed:
        said.append(f"these variables of the job around kvproof were hidden: {', '.join(removed)}")
    return said
