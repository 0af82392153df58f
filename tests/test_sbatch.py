"""The job script, with stand-ins for Slurm's commands on a site that sets KillOnBadExit=1."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "slurm/fit.sbatch"
COMMANDS = {
    "srun": """
        echo "srun $*" >> calls; kills=1 worst=0
        while [[ $1 == --* ]]; do [[ $1 == --kill-on-bad-exit=0 ]] && kills=0; shift; done
        for status in $STATUSES; do
            STATUS=$status "$@"; status=$?
            ((status > worst)) && worst=$status
            ((status && kills)) && exit 143
            [[ -e cancelled ]] && exit 137
        done
        exit $worst""",
    "cauvis-lit": 'exit "$STATUS"',
    "scancel": 'echo "$*" > cancelled',
    "scontrol": 'echo "$*" > requeued',
    "squeue": "echo RUNNING",
    "sleep": "",
}


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("statuses", "requeued", "cancelled"),
    [
        ("0 0", False, False),
        ("138 138", True, False),
        ("143 75", True, False),
        ("124", True, False),
        ("1", False, False),
        ("1 143", False, True),
        ("75 139", False, True),
        ("75 75", False, False),
    ],
)
def test_only_a_stop_is_requeued_and_a_failure_ends_all_tasks(statuses, requeued, cancelled):
    for name, body in COMMANDS.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    tasks = len(statuses.split())
    job = {"JOB_ID": 7, "STEP_ID": 0, "JOB_NUM_NODES": 1, "CPUS_PER_TASK": 1, "GPUS_PER_TASK": 1}
    job |= {"NTASKS": tasks, "NTASKS_PER_NODE": tasks}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in job.items()})
    os.environ.update(STATUSES=statuses, PATH=f"{Path.cwd()}:{os.environ['PATH']}")
    status = subprocess.call(["bash", SCRIPT])
    assert (status == 0) == (statuses == "0 0")
    assert (Path("requeued").exists(), Path("cancelled").exists()) == (requeued, cancelled)
    assert "--gpu-bind=none" in Path("calls").read_text()
