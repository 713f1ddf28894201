"""The command `federate join`, which serves as a SuperNode for one run after another.

It speaks the Fleet API through Flower's client. It never fetches a bundle, takes on a task or
opens a port. All that it does with a message is to pass the payload to the installed `Node`.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node as NodeId
from flwr.proto.run_pb2 import GetRunRequest, Run
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_protobuf_utils as parts
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from secondsite.errors import InputError
from secondsite.federation.flower import keys
from secondsite.federation.flower.app import (
    APP,
    INLINE_BYTES,
    from_records,
    installed_bundle,
    to_records,
)
from secondsite.federation.flower.processes import node_process
from secondsite.federation.node import Node
from secondsite.federation.protocol import VERSION, Payload
from secondsite.notices import status
from secondsite.sites.selection import PART_MARK
from secondsite.storage.run_folder import locked
from secondsite.tables.files import require_exists

POLL_SECONDS = 1  # the shortest time between two requests that find no message
RETRY_SECONDS = 5  # the longest pause before a SuperLink that is out of reach is tried again
_UNAVAILABLE = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)

A = TypeVar("A")
B = TypeVar("B")


class _RunEnded(Exception):
    """The node was told to stop, or the SuperLink no longer knows it."""


def join(node: Node, stop: threading.Event, prefix: str = "") -> None:
    """Serve the coordinator until `stop` is set, with `prefix` before each line of output.

    `node.folder` holds the hospital's keys. Each run is answered by a new node with the settings
    of `node`, so nothing that one run leaves in memory reaches the next.
    """
    consortium = keys.read_keys(node.folder, coordinator=False)
    if PART_MARK not in str(node.site):
        require_exists(node.site)
    if node.device not in ("auto", "cpu"):
        from secondsite.training.devices import choose_device  # it imports torch

        choose_device(node.device)
    node = replace(node, site=node.site.absolute(), folder=node.folder.resolve())
    address = f"{consortium.host}:{consortium.port}"
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if keys.LOOPBACK not in direct.split(","):
        os.environ["no_proxy"] = f"{direct},{keys.LOOPBACK}".lstrip(",")
    with locked(node.folder):
        while not stop.is_set():
            status(f"{prefix}Waiting for the coordinator at {address}. Ctrl-C ends this.")
            link = _Connection(node.folder, address, stop, prefix)
            try:
                with link.client, node_process(node, prefix, link.watch) as answer, link.admitted():
                    _serve(link, answer, prefix)
            except ChildProcessError:
                status(f"{prefix}The node's process has died; see {node.folder / keys.LOG}.")
            except _RunEnded:
                pass
            except (httpx.HTTPError, ObjectPullError, ObjectPushError) as error:
                _log(node.folder, "Left the run", error)
            stop.wait(POLL_SECONDS)


def _serve(link: "_Connection", answer: Callable[[Payload], Payload], prefix: str) -> None:
    """Answer the SuperLink's messages, and refuse those of a run with another bundle."""
    run_of, installed = cache(link.run), installed_bundle().hash_str
    while True:
        message, tree = link.receive()
        if (run := run_of(message.metadata.run_id)).fab_hash == installed:
            reply = answer(link.payload(message, tree))
            link.send(Message(to_records(reply), reply_to=message), len(reply) <= INLINE_BYTES)
            continue
        status(
            f"{prefix}Refused a run, because its app is not that of the secondsite installed here "
            f"({VERSION}). Nothing of it was installed or run. The coordinator and this hospital "
            "need the same commit or wheel."
        )
        if run.fab_id == APP:  # every version of the coordinator can explain the node's reply
            reply = answer(Payload(json.dumps({"version": None})))
            link.send(Message(to_records(reply), reply_to=message))
        else:
            refusal = Error(ErrorCode.INVALID_FAB, "This node runs only its installed secondsite.")
            link.send(Message(refusal, reply_to=message))


def _log(folder: Path, what: str, error: Exception) -> None:
    with (folder / keys.LOG).open("a", encoding="utf-8") as log:
        print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {what}: {error!r}", file=log)


class _Connection:
    """A node's connection to one SuperLink, over TLS and with the hospital's key."""

    def __init__(self, folder: Path, address: str, stop: threading.Event, prefix: str) -> None:
        self.folder, self.address, self.stop, self.prefix = folder, address, stop, prefix
        self.node, self.forgotten = NodeId(), False
        try:
            key = load_ssh_private_key((folder / keys.KEY).read_bytes(), None)
            if not isinstance(key, EllipticCurvePrivateKey):
                raise ValueError("the key is not on an elliptic curve")
            self.public_key = public_key_to_bytes(key.public_key())
            self.client = FleetHttpClient.from_server_address(
                address,
                insecure=False,
                root_certificates=(folder / keys.AUTHORITY).read_bytes(),
                interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
            )
        except (ValueError, OSError) as error:
            raise keys.damaged(folder, error) from None

    def watch(self) -> None:
        """Raise `_RunEnded` if there is no reason to go on."""
        if self.stop.is_set() or self.forgotten:
            raise _RunEnded

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Wait for the SuperLink, and be online there for the length of a `with` block."""
        request = fleet.ActivateNodeRequest(
            public_key=self.public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        try:
            self.node.node_id = self._call(self.client.ActivateNode, request).node_id
        except httpx.HTTPError as error:
            _log(self.folder, "Turned away", error)
            raise InputError(
                f"{self.prefix}Turned away at {self.address}, or unable to trust it; see "
                f"{self.folder / keys.LOG}. "
                "Check this machine's clock and the coordinator's, because Flower refuses a "
                "node whose clock is 5 seconds ahead, or 5 minutes behind. "
                "Both also need keys from the same `federate keys`. "
                "After a crash, wait a minute before you join again."
            ) from None
        (heartbeats := HeartbeatSender(self._heartbeat)).start()
        try:
            yield
        finally:
            heartbeats.stop()
            with suppress(httpx.HTTPError):
                self.client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self.node.node_id))

    def run(self, run_id: int) -> Run:
        return self._call(self.client.GetRun, GetRunRequest(node=self.node, run_id=run_id)).run

    def receive(self) -> tuple[Message, ObjectTree]:
        """Wait for the next message, and return it with the list of its parts."""
        while True:
            asked = time.monotonic()
            found = self._call(self.client.PullMessages, fleet.PullMessagesRequest(node=self.node))
            if found.messages_list:
                return message_from_proto(found.messages_list[0]), found.message_object_trees[0]
            self.stop.wait(asked + POLL_SECONDS - time.monotonic())

    def payload(self, message: Message, tree: ObjectTree) -> Payload:
        """Return a message's payload, which is fetched in parts unless it came inside."""
        if not message.content:
            pull = parts.make_pull_object_fn_protobuf(
                partial(self._call, self.client.PullObject), self.node, message.metadata.run_id
            )
            message = pull_and_inflate_object_from_tree(
                tree, pull, lambda _: None, return_type=Message
            )
        return from_records(message.content)

    def send(self, reply: Message, inline: bool = False) -> None:
        """Send a reply, with its content either inside it or in parts."""
        vars(reply.metadata)["_message_id"] = reply.object_id
        request = fleet.PushMessagesRequest(
            node=self.node,
            messages_list=[
                message_to_proto(reply if inline else remove_content_from_message(reply))
            ],
            message_object_trees=[get_object_tree(reply)],
        )
        wanted = self._call(self.client.PushMessages, request)
        if not inline:
            push = parts.make_push_object_fn_protobuf(
                partial(self._call, self.client.PushObject),
                self.node,
                reply.metadata.run_id,
                wanted.session_id,
            )
            objects = get_all_nested_objects(reply)
            push_objects(objects, push, object_ids_to_push=set(wanted.objects_to_push))

    def _call(self, method: Callable[[A], B], request: A) -> B:
        """Make a request, and repeat it for as long as the SuperLink is out of reach.

        Flower's retries would not do, since they end the process when a run is over.
        """
        pause = 0.1
        while True:
            self.watch()
            try:
                return method(request)
            except httpx.HTTPStatusError as error:
                if self.node.node_id and error.response.status_code == HTTPStatus.UNAUTHORIZED:
                    raise _RunEnded from None
                if error.response.status_code not in _UNAVAILABLE:
                    raise
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise
            self.stop.wait(pause := min(2 * pause, RETRY_SECONDS))

    def _heartbeat(self) -> bool:
        """Tell the SuperLink that this node is alive, and return whether it has heard that."""
        request = SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        try:
            return self.client.SendNodeHeartbeat(request).success
        except httpx.HTTPStatusError as error:
            self.forgotten |= error.response.status_code == HTTPStatus.UNAUTHORIZED
        except httpx.TransportError:
            pass
        return False
