"""Shared by the MXNet scripts: runs the calling script again as a parameter-server job on loopback."""

import os
import socket
import subprocess
import sys
import time

WORKERS = 2
DEADLINE_S = 120


def join(servers=1):
    """Return the `mxnet` module in a worker. The first process starts the job, and exits with its outcome."""
    if "DMLC_ROLE" not in os.environ:
        sys.exit(_run(servers))
    import mxnet  # a server or a scheduler does its work in this import, and never returns

    return mxnet


def _run(servers):
    """Return 1 as soon as a process fails, 0 once every worker has ended well, and 2 at the deadline."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "DMLC_NUM_WORKER": str(WORKERS),
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_INTERFACE": "lo",
    }
    roles = ["worker"] * WORKERS + ["server"] * servers + ["scheduler"]
    members = [subprocess.Popen([sys.executable, *sys.argv], env=dict(os.environ, DMLC_ROLE=r, **job)) for r in roles]
    try:
        end = time.monotonic() + DEADLINE_S
        while time.monotonic() < end:
            statuses = [member.poll() for member in members]
            for number, status in enumerate(statuses):
                if status:
                    print(f"a {roles[number]} ended with status {status}")
                    return 1
            if None not in statuses[:WORKERS]:
                return 0
            time.sleep(0.1)
        print(f"the job did not end in {DEADLINE_S} s, which shows nothing")
        return 2
    finally:
        for member in members:
            member.kill()
            member.wait()
