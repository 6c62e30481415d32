"""Runs a script of this folder in several processes, and joins the lists that they print."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run(job, *argument_lists):
    environment = os.environ | {
        "PYTHONPATH": str(Path(job.__file__).parents[1]),
        "JAX_PLATFORMS": "cpu",
    }
    commands = [
        [sys.executable, job.__file__, *map(str, arguments)] for arguments in argument_lists
    ]
    processes = [
        subprocess.Popen(c, env=environment, stdout=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [result for output in outputs for result in json.loads(output.splitlines()[-1])]
