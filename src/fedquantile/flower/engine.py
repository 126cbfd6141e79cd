"""All that we take from Flower. Much of it is private there, so its release is pinned."""

# ruff: noqa: E402

from fedquantile.flower import environment

environment.require_flower()
environment.switch_off_services()

import hashlib
import logging
import secrets
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, fab_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedquantile.files import write_atomic
from fedquantile.flower.parcel import Sealed

__all__ = [
    "ControlHttpClient",
    "ErrorCode",
    "HttpGrid",
    "Message",
    "RunNotRunningException",
    "SubStatus",
    "TaskIdentity",
    "TaskType",
    "control_pb2",
    "pull_task_input",
    "push_message",
    "push_task_output",
    "run_from_proto",
    "runtime_pb2",
]

# Our commands say what happened in their own words.
logging.getLogger("flwr").setLevel(logging.CRITICAL)


def bundle(files: Mapping[str, bytes]) -> Any:
    """A Flower app, packed for starting a run."""
    # Flower's builder calls a deprecated part of one of its dependencies.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        content = build_fab_from_files(files)[0]
    return fab_pb2.Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)


def wrap(sealed: Sealed) -> Any:
    """The content of a Flower message that carries a parcel."""
    cover = ConfigRecord({"label": sealed.label, "signature": sealed.signature})
    return RecordDict({"cover": cover, "load": ConfigRecord({"messages": list(sealed.messages)})})


def unwrap(message: Any) -> Sealed:
    """The parcel in a Flower message. If it holds none, the result is one that no key opens."""
    records = message.content.config_records if message.has_content() else {}
    cover, messages = records.get("cover", {}), records.get("load", {}).get("messages")
    if not isinstance(messages, list):
        return Sealed()
    label, signature = cover.get("label"), cover.get("signature")
    valid = all(isinstance(part, bytes) for part in (label, signature, *messages))
    return Sealed(label, signature, tuple(messages)) if valid else Sealed()


class Tasks:
    """The queue of work in a SuperLink or SuperNode, taken by us and not by Flower's executor.

    That executor installs and runs whatever app a task names. Under `--isolation process` it is
    not started, and the secret in `flags` keeps any other from taking its place.
    """

    def __init__(self, home: Path, port: int, certificate: bytes | None = None) -> None:
        secret, file = secrets.token_bytes(32), home / "executor.secret"
        write_atomic(file, secret, private=True)
        self.address = f"{environment.LOOPBACK}:{port}"
        self.flags = [
            *("--host", environment.LOOPBACK, "--port", str(port)),
            *("--isolation", "process", "--superexec-auth-secret-file", str(file)),
        ]
        self._certificate = certificate
        methods = {"/flwr.proto.Runtime/AcquireTask"}
        signer = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)
        self._queue = self._connect(signer)

    def acquire(self, *types: str) -> str:
        """The token of the oldest waiting task of these types; empty if there is none yet."""
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=types)
        try:
            return str(self._queue.AcquireTask(request).token)
        except httpx.TransportError:
            return ""

    @contextmanager
    def working_on(self, token: str) -> Iterator[Any]:
        """A client for one task, which is kept alive meanwhile."""
        with self._connect(RuntimeTokenHttpInterceptor(token)) as client:

            def beat() -> bool:
                try:
                    client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
                except httpx.HTTPError:
                    return False
                return True

            heartbeat = HeartbeatSender(beat)
            heartbeat.start()
            try:
                yield client
            finally:
                heartbeat.stop()

    def close(self) -> None:
        self._queue.close()

    def _connect(self, interceptor: Any) -> Any:
        insecure = self._certificate is None
        return RuntimeHttpClient.from_server_address(
            self.address, insecure, self._certificate, [interceptor]
        )
