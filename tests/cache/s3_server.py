"""A real S3 server on loopback: SeaweedFS, which .ci/run installs."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

import tiny
from obstore.exceptions import BaseError
from obstore.store import S3Store

WEED = tiny.REPOSITORY / ".venv/seaweedfs/bin/weed"
KEY = "test-key-id"
SECRET = "test-secret-key"
BUCKET = "caches"
PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Server:
    def __init__(self, folder):
        self.folder = folder
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            self.ports = {flag: held.getsockname()[1] for flag, held in zip(PORTS, sockets, strict=True)}
        self.endpoint = f"http://127.0.0.1:{self.ports['-s3.port']}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.client = S3Store(
            BUCKET,
            config={"endpoint": self.endpoint, "access_key_id": KEY, "secret_access_key": SECRET},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        user = {
            "name": "tests",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        flags = [
            *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=2000", "-volume.max=40", "-master.raftHashicorp"),
            *("-s3", "-s3.config=users.json", "-s3.port.iceberg=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *(f"{flag}={port}" for flag, port in self.ports.items()),
        ]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([WEED, "server", *flags], cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while True:
            try:
                self.client.put("ready", bytes(2**20))  # this also makes the bucket
                return
            except (BaseError, FileNotFoundError):
                assert self.process.poll() is None, (self.folder / "log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.2)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def objects(self, address):
        prefix = address.split("/", 3)[3]
        names = [entry["path"] for page in self.client.list(prefix) for entry in page]
        return {name.removeprefix(f"{prefix}/"): name for name in names}

    def download(self, address, folder):
        for name, key in self.objects(address).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(bytes(self.client.get(key).bytes()))
        return folder
