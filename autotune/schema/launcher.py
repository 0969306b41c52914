"""The `launcher` section says how a trial gets its devices: here, or as a job in a queue."""

import shlex
from dataclasses import dataclass, fields
from typing import Literal

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.secrets import secret_in

TEXT_SETTINGS = (
    *("partition", "account", "qos", "constraint", "sbatch", "srun", "setup"),
    *("container_image", "container_mounts", "prefix"),
)
OUTPUT_OPTIONS = ("--output", "-o", "--error", "-e")
OUTPUT_IS_KEPT = "Each job's output is kept in its trial's folder"
# A sweep could not follow a job that had its own value for one of these.
RESERVED_SBATCH_OPTIONS: dict[tuple[str, ...], str] = {
    ("--nodes", "-N"): "The nodes follow from cluster.devices",
    ("--time", "-t", "--time-min"): "Use launcher.time_limit_s",
    ("--job-name", "-J"): "A sweep finds its jobs by their names",
    OUTPUT_OPTIONS: OUTPUT_IS_KEPT,
    ("--requeue",): "A job that is preempted is submitted anew, as launcher.retries says",
    ("--clusters", "-M"): "Run the sweep on a login node of that cluster",
    ("--array", "-a", "--wait", "-W", "--wrap", "--test-only"): "Leave it out",
}


@dataclass(frozen=True, kw_only=True)
class LauncherSettings:
    """The `launcher.*` settings say whether trials are Slurm jobs, and what the site asks for."""

    kind: Literal["local", "slurm"] = "local"
    """How trials are started, as `launcher=` sets it: on the devices at hand (`local`), or each as
    a job in a queue (`slurm`). It can also be given beside a saved config."""
    partition: str | None = None
    """The jobs' partition."""
    account: str | None = None
    """The account that the jobs are charged to."""
    qos: str | None = None
    """The jobs' quality of service."""
    constraint: str | None = None
    """The features that the nodes must have, such as `h100&ib`."""
    sbatch: str | None = None
    """Further options of `sbatch`, such as `--reservation=ours --mem=400G`. One that asks for GPUs,
    CPUs or memory takes the place of the default request."""
    srun: str | None = None
    """Further options of `srun`, such as `--mpi=pmix`."""
    setup: str | None = None
    """Shell lines that each job runs first, such as `module load cuda; source env/bin/activate`."""
    container_image: str | None = None
    """The image in which pyxis runs the command."""
    container_mounts: str | None = None
    """Pyxis's mounts, such as `/data:/data`. The current folder and the sweep's are added."""
    prefix: str | None = None
    """The words before the command on each node, such as `apptainer exec --nv image.sif`."""
    tasks: Literal["auto", "node", "device", "once"] = "auto"
    """Whether the command is started on each `node`, for each `device`, or `once` because it calls
    `srun` itself. By default that is read from the command."""
    exclusive: bool | None = None
    """Whether a job takes whole nodes, with all their CPUs and memory. By default it does if it
    spans nodes or has 8 GPUs. Any other job asks for 4 CPUs for each GPU."""
    time_limit_s: float | None = None
    """The longest time limit that a job may ask for. A job asks for its trial's deadline and a
    minute more, and a command's first run for 30 minutes."""
    retries: int = 3
    """How often a trial is submitted again after preemption or another infrastructure failure."""
    poll_s: float = 30
    """The seconds between two calls of `squeue`, each of which covers all the sweep's jobs."""
    file_lag_s: float = 60
    """How late the shared file system may show what a node has written."""

    def __post_init__(self) -> None:
        require_positive("launcher", time_limit_s=self.time_limit_s, poll_s=self.poll_s)
        for name in ("retries", "file_lag_s"):
            if not getattr(self, name) >= 0:
                raise BadInput(f"launcher.{name}={getattr(self, name)} must not be negative.")
        for field in fields(self):
            if not self.is_queued and getattr(self, field.name) != field.default:
                raise BadInput(f"launcher.{field.name} needs launcher=slurm. Add that.")
        for name in TEXT_SETTINGS:
            self._check_text(name)
        if self.container_mounts and not self.container_image:
            raise BadInput("launcher.container_mounts needs launcher.container_image. Add that.")
        self._check_words()

    @property
    def is_queued(self) -> bool:
        """Whether trials wait in a queue, and run on other machines than this one."""
        return self.kind != "local"

    def words(self, name: Literal["sbatch", "srun", "prefix"]) -> list[str]:
        """Return one of the settings that hold words, split as a shell would split it."""
        try:
            return shlex.split(getattr(self, name) or "")
        except ValueError as error:
            reason = str(error).lower()
            raise BadInput(f"launcher.{name} cannot be split into words: {reason}.") from error

    def option_among(self, name: Literal["sbatch", "srun"], *options: str) -> str | None:
        """Return the first of these options that the setting of this name has, or None."""
        for word in self.words(name):
            # A short option's value may follow it at once, as in -N4.
            given = word.partition("=")[0] if word.startswith("--") else word[:2]
            if given in options:
                return given
        return None

    def _check_text(self, name: str) -> None:
        text = getattr(self, name) or ""
        if "\0" in text:
            raise BadInput(f"launcher.{name} has a NUL character, which no program can be given.")
        if secret := secret_in(text):
            raise BadInput(
                f"launcher.{name} sets {secret}, and a sweep stores its settings and logs them. "
                "Export a secret in your shell, such as HF_TOKEN: jobs inherit it."
            )

    def _check_words(self) -> None:
        self.words("prefix")
        for name in ("sbatch", "srun"):
            words = self.words(name)
            if words and not words[0].startswith("-"):
                raise BadInput(
                    f"launcher.{name} starts with {words[0]}, which is not an option. "
                    "Give options alone, each with its dashes."
                )
        for options, suggestion in RESERVED_SBATCH_OPTIONS.items():
            if option := self.option_among("sbatch", *options):
                raise BadInput(f"launcher.sbatch cannot have {option}. {suggestion}.")
        if option := self.option_among("srun", *OUTPUT_OPTIONS):
            raise BadInput(f"launcher.srun cannot have {option}. {OUTPUT_IS_KEPT}.")
