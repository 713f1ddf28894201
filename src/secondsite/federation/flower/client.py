"""The Flower app that a hospital's SuperNode runs for each message."""

import os
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from pydantic import TypeAdapter

from secondsite.federation.flower.ipc import write_events
from secondsite.federation.flower.processes import FOLDER_VARIABLE
from secondsite.federation.flower.records import from_records, to_records
from secondsite.federation.flower.supernode import NODE
from secondsite.federation.node import Node

app = ClientApp()


@app.train()
def answer(message: Message, context: Context) -> Message:
    """Pass the coordinator's message to this hospital's node, and return the node's reply."""
    scratch = Path(os.environ[FOLDER_VARIABLE])
    write_events(scratch)
    node = TypeAdapter(Node).validate_json((scratch / NODE).read_bytes())
    return Message(to_records(node.answer(from_records(message.content))), reply_to=message)
