"""The command `federate run`, which serves a SuperLink for the length of one run.

The SuperLink runs in a thread of the coordinator's process. The coordinator puts its messages
straight into the SuperLink's state, so only the nodes make requests.
"""

import asyncio
import logging
import socket
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path

import uvicorn
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.cli.config_utils import get_fab_metadata
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    ErrorCode,
)
from flwr.proto.node_pb2 import Node as NodeId
from flwr.server.superlink.linkstate import LinkState
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.main import create_app
from flwr.superlink.servicer.fleet.fleet_handlers import pull_object
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from secondsite.errors import InputError, listed, require_range, suggestion
from secondsite.federation.coordinator import Job, Tensors, coordinate
from secondsite.federation.flower import keys
from secondsite.federation.flower.app import (
    INLINE_BYTES,
    from_records,
    installed_bundle,
    to_records,
)
from secondsite.federation.protocol import CARRY_ON, Payload
from secondsite.notices import status
from secondsite.report.results import Report
from secondsite.storage import run_folder
from secondsite.storage.run_folder import locked

MAX_MINUTES = 10_000
STOP_SECONDS = 2  # for the requests that are under way when the run ends
_REFUSALS = (ErrorCode.INVALID_FAB, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)
HOLD_SECONDS = 2


def run(folder: Path, job: Job, minutes: float, watch: Callable[[], None] = lambda: None) -> Report:
    """Start a SuperLink, run the job on it, and return the consortium's report.

    Args:
        folder: The coordinator's folder of keys.
        job: What to train, and at which hospitals.
        minutes: How long to wait for a hospital to join or to answer.
        watch: Called often during each wait. It may raise an error to stop the run.
    """
    known = keys.read_keys(folder, coordinator=True).hospitals
    require_range("timeout", minutes, 0.01, MAX_MINUTES)
    for name in (*job.sites, *job.external):
        if name not in known:
            raise InputError(f"{name} has no key here. {suggestion(name, known)}")
    with locked(job.out):
        run_folder.require_free(job.out, job.force or run_folder.is_unfinished(job.out))
    with serving(folder, installed_bundle()) as link:
        return coordinate(job, partial(link.post, minutes=minutes, watch=watch), fedavg)


@dataclass(frozen=True)
class SuperLink:
    """A SuperLink that is serving one run."""

    state: LinkState
    run_id: int
    nodes: dict[str, int]  # each hospital's node id, which Flower ties to the hospital's key
    release: Callable[[str], object]  # tells a hospital that a message is waiting

    def post(
        self,
        payloads: Mapping[str, Payload],
        minutes: float,
        watch: Callable[[], None] = lambda: None,
    ) -> dict[str, Payload]:
        """Send each hospital its payload, and return every hospital's reply.

        Flower raises no error for a silent node, so the deadline is enforced here.
        """
        seconds = 60 * minutes
        for tries in _polling(seconds, watch):
            present = self.state.get_nodes(self.run_id)
            if not (absent := [name for name in payloads if self.nodes[name] not in present]):
                break
            if not tries:
                status(f"Waiting for {listed(absent)} to join.")
        else:
            raise InputError(f"{listed(absent)} has not joined. Have it join. {CARRY_ON}")
        names = {self._push(n, payload, 2 * seconds + 60): n for n, payload in payloads.items()}
        replies = {}
        for _ in _polling(seconds, watch):
            for reply in self.state.get_message_res(set(names), self.run_id):
                name = names.pop(asked := reply.metadata.reply_to_message_id)
                replies[name] = self._payload(name, reply)
                self.state.delete_messages({asked})
                for message_id in (asked, reply.metadata.message_id):
                    self.state.object_store.delete(message_id)
            if not names:
                return replies
        raise InputError(
            f"{listed(names.values())} gave no answer in {minutes:g} minutes. "
            f"Have it checked, or raise --timeout. {CARRY_ON}"
        )

    def _push(self, name: str, payload: Payload, ttl: float) -> str:
        """Leave a message for a hospital, and return the message's id."""
        metadata = Metadata(
            self.run_id, "", SUPERLINK_NODE_ID, self.nodes[name], "", "", time.time(), ttl, "train"
        )
        message, store = make_message(metadata, to_records(payload)), self.state.object_store
        with no_object_id_recompute():
            vars(metadata)["_message_id"] = message.object_id
            objects = get_all_nested_objects(message)
            for missing in store.preregister(self.run_id, get_object_tree(message)):
                store.put(missing, objects[missing].deflate())
        inline = len(payload) <= INLINE_BYTES
        if not self.state.store_message_ins(
            message if inline else remove_content_from_message(message)
        ):
            raise InputError(f"Flower has ended the run; see {keys.LOG}. {CARRY_ON}")
        self.release(name)
        return metadata.message_id

    def _payload(self, name: str, reply: Message) -> Payload:
        """Return a reply's payload, and wait for its parts unless it came inside the reply."""
        stopped = InputError(f"{name} stopped before it answered. Have it join again. {CARRY_ON}")
        if reply.has_error():  # its text may hold the hospital's data, so it is not shown
            if reply.error.code in _REFUSALS:
                raise InputError(
                    f"{name} refused this run's app, which is not that of its secondsite. It needs "
                    "the coordinator's commit or wheel."
                )
            raise stopped
        if reply.content:
            return from_records(reply.content)
        tree = self.state.object_store.get_object_tree(reply.metadata.message_id)
        pull = make_pull_object_fn_protobuf(
            partial(pull_object, state=self.state), NodeId(), self.run_id
        )
        try:
            whole = pull_and_inflate_object_from_tree(
                tree,
                pull,
                lambda _: None,
                return_type=Message,
                max_time=reply.metadata.ttl,
                max_tries_per_object=None,
                initial_backoff=0.01,
                backoff_cap=0.25,
            )
            return from_records(whole.content)
        except ObjectPullError:
            raise stopped from None
        except (LookupError, TypeError, ValueError):
            return Payload("")  # which every reader refuses as damaged


def _polling(seconds: float, watch: Callable[[], None]) -> Iterator[int]:
    """Count the tries until the time is up, with pauses that grow with the time spent."""
    began, tries = time.monotonic(), 0
    while True:
        yield tries
        if (spent := time.monotonic() - began) > seconds:
            return
        watch()
        time.sleep(min(0.005 + spent / 50, 0.25))
        tries += 1


@contextmanager
def serving(folder: Path, bundle: Fab) -> Iterator[SuperLink]:
    """Serve a run of this bundle, with the coordinator's folder of keys, in a `with` block."""
    consortium = keys.read_keys(folder, coordinator=True)
    with ExitStack() as stack:
        stack.enter_context(_logging_to(folder / keys.LOG))
        app = create_app()
        app.state.enable_supernode_auth = True
        state: LinkState = app.state.linkstate_factory.state()
        try:
            # Hospitals that are not in this run are registered too, so that they can stay joined.
            public = {name: _public_key(folder, name) for name in consortium.hospitals}
            nodes = {
                name: state.create_node(
                    NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, HEARTBEAT_DEFAULT_INTERVAL
                )
                for name, key in public.items()
            }
            config = uvicorn.Config(
                access := FleetAccess(app, public.values()),
                ssl_certfile=folder / keys.CERTIFICATE,
                ssl_keyfile=folder / keys.KEY,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=STOP_SECONDS,
            )
            config.load()
        except (ValueError, OSError) as error:
            raise keys.damaged(folder, error) from None
        run_id = stack.enter_context(_running(state, bundle))
        listener, server = stack.enter_context(_listener(consortium)), uvicorn.Server(config)
        runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        soon = runner.get_loop().call_soon_threadsafe

        def serve() -> None:
            with runner:
                runner.run(server.serve([listener]))

        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield SuperLink(state, run_id, nodes, lambda name: soon(access.release, public[name]))
        finally:
            soon(access.close)
            server.should_exit = True
            thread.join()


def _public_key(folder: Path, hospital: str) -> bytes:
    key = load_ssh_public_key(keys.public_key(folder, hospital).read_bytes())
    if not isinstance(key, EllipticCurvePublicKey):
        raise ValueError(f"the key of {hospital} is not on an elliptic curve")
    return public_key_to_bytes(key)


def _listener(consortium: keys.Consortium) -> socket.socket:
    """Open the coordinator's port, to this machine alone if that is where the hospitals are."""
    host = keys.LOOPBACK if consortium.host in (keys.LOOPBACK, "localhost") else "0.0.0.0"
    try:
        listener = socket.create_server((host, consortium.port))
    except OSError as error:
        raise InputError(
            f"Port {consortium.port} cannot be opened ({error.strerror}). End the run that uses it."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


@contextmanager
def _running(state: LinkState, bundle: Fab) -> Iterator[int]:
    """Start a run whose task is this process, keep it alive, and yield its id."""
    name, version = get_fab_metadata(bundle.content)
    run_id = state.create_run(
        fab_id=name,
        fab_version=version,
        fab_hash=state.store_fab(bundle),
        override_config={},
        federation_id=NOOP_FEDERATION_ID,
        federation_config=None,
        flwr_aid=NOOP_FLWR_AID,
        primary_task_type=TaskType.SERVER_APP,
    )
    task = state.get_run_info(run_ids=[run_id])[0].primary_task_id
    assert task is not None
    state.claim_task(task)
    state.activate_task(task)
    (heartbeats := HeartbeatSender(partial(state.acknowledge_task_heartbeat, task))).start()
    try:
        yield run_id
    finally:
        heartbeats.stop()


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Write the logs of Flower and of its web server to a file, and keep them off the screen."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    before = {logger: logger.handlers for logger in map(logging.getLogger, ("flwr", "uvicorn"))}
    for logger in before:
        logger.handlers = [handler]
    try:
        yield
    finally:
        for logger, handlers in before.items():
            logger.handlers = handlers
        handler.close()


class FleetAccess:
    """Middleware that serves the nodes' API alone, with long polling.

    The SuperLink has its nodes' API and its control API on one port, and the control API asks for
    no credentials. Without this, anyone who reaches the port could register a key or start a run.

    A node's request for a message is held until there is one, for at most `HOLD_SECONDS`. A node
    thus gets its message at once, and seldom asks while it is idle. Nodes are known here by their
    public keys, which Flower authenticates afterwards.
    """

    def __init__(self, app: ASGIApp, public_keys: Iterable[bytes]) -> None:
        self.app, self.closed = app, False
        self._due = {b64encode(key).decode(): asyncio.Event() for key in public_keys}

    def release(self, public_key: bytes) -> None:
        """Let a node's request through, since a message is waiting for it."""
        self._due[b64encode(public_key).decode()].set()

    def close(self) -> None:
        """Turn the nodes away, which tells them that the run is over."""
        self.closed = True
        for due in self._due.values():
            due.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if not scope["path"].startswith("/v1/fleet/"):
            app = Response(status_code=HTTPStatus.FORBIDDEN)
        elif scope["path"] == "/v1/fleet/pull-messages":
            key = Headers(scope=scope).get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")
            if not self.closed and (due := self._due.get(key)):
                with suppress(TimeoutError):
                    await asyncio.wait_for(due.wait(), HOLD_SECONDS)
                due.clear()
            if self.closed:
                app = Response(status_code=HTTPStatus.UNAUTHORIZED)
        await app(scope, receive, send)


def fedavg(each: Sequence[Tensors], weights: Sequence[int]) -> Tensors:
    """Return the weighted mean of each tensor.

    Only the strategy's aggregation is used. Its own loop would pass over a node that fails, where
    we must name it.
    """
    replies = []
    for tensors, weight in zip(each, weights, strict=True):
        arrays = ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})
        replies.append(RecordDict({"arrays": arrays, "metrics": MetricRecord({"size": weight})}))
    return {name: mean.numpy() for name, mean in aggregate_arrayrecords(replies, "size").items()}
