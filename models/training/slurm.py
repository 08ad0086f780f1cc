"""Lightning's cluster environment for the tasks of one `srun` step."""

import os
import signal

from lightning.pytorch.plugins.environments import SLURMEnvironment


class SlurmStepEnvironment(SLURMEnvironment):
    """Reads the step's variables where Lightning reads the allocation's.

    Lightning requires --ntasks-per-node, requires a step to fill its allocation, and does not
    detect Slurm in a job named "interactive", which is salloc's default name.
    """

    def __init__(self) -> None:
        # The base constructor is what requires --ntasks-per-node.
        self.auto_requeue = False  # a requeued job resumes like any rerun
        self.requeue_signal = signal.SIGUSR1

    @property
    def main_address(self) -> str:
        first_node = self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        return os.environ.get("MASTER_ADDR", first_node)

    @property
    def main_port(self) -> int:
        """Differs between the concurrent steps of one job."""
        job_id, step_id = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
        return int(os.environ.get("MASTER_PORT", 15000 + (job_id + 997 * step_id) % 10000))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Any distribution of tasks over nodes is valid."""
