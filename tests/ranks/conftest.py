import os
import socket
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def torchrun():
    """Starts two ranks that talk over the loopback interface, and waits for them."""
    pytest.importorskip("torch")

    def launch(*arguments, folder):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as launcher:
            try:
                output = launcher.communicate(timeout=420)[0]
            finally:
                launcher.terminate()  # it passes the signal on to its ranks
        return launcher.returncode, output

    return launch
