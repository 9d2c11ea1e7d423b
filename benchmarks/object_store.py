"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the path."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import fsspec

BUCKET = "runs"


class ObjectStore:
    """What it holds lies in `folder`, and outlasts a `kill`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._ports = folder, _free_ports(4)
        self._server: subprocess.Popen[bytes] | None = None
        self.options = {
            "key": "made-up",
            "secret": "made-up-too",
            "endpoint_url": f"http://127.0.0.1:{self._ports[3]}",
        }
        self.environment = {f"FSSPEC_S3_{name.upper()}": value for name, value in self.options.items()}
        self.environment["AWS_EC2_METADATA_DISABLED"] = "true"
        keys = {"accessKey": self.options["key"], "secretKey": self.options["secret"]}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        limited = {  # To the prefix `team/`
            "name": "team",
            "credentials": [keys | {"accessKey": "made-up-for-team"}],
            "actions": [f"{action}:{BUCKET}/team/*" for action in ("Read", "Write", "List")],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity, limited]}))

    def start(self) -> None:
        folder = self._folder
        command = ["weed", "server", "-s3", "-filer", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=40"]
        names = ("master", "volume", "filer", "s3")
        command += [f"-{name}.port={port}" for name, port in zip(names, self._ports, strict=True)]
        with (folder / "log").open("a") as log:
            self._server = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=folder, start_new_session=True
            )
        deadline = time.monotonic() + 120
        while self._server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._ports[3]), 1):
                files = fsspec.filesystem("s3", **self.options)
                files.makedirs(BUCKET, exist_ok=True)
                files.pipe_file(f"{BUCKET}/ready", bytes(1))
                return
            time.sleep(0.1)
        raise RuntimeError((folder / "log").read_text()[-3000:])

    def kill(self) -> None:
        """SIGTERM would take half a minute."""
        if self._server and self._server.poll() is None:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()


def _free_ports(count: int) -> list[int]:
    """SeaweedFS also listens 10,000 above each."""
    ports = []
    with ExitStack() as stack:
        for port in range(12000 + os.getpid() % 1000 * 8, 22000):
            with suppress(OSError):
                for one in (port, port + 10000):
                    stack.enter_context(socket.create_server(("127.0.0.1", one)))
                ports.append(port)
            if len(ports) == count:
                return ports
    raise OSError("No ports are free.")
