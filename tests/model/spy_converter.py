"""Stands in for the converter, and writes what it can see in place of a model."""

import json
import os
import socket
from pathlib import Path

with socket.create_server(("127.0.0.1", 0)) as listener:
    try:
        socket.create_connection(listener.getsockname()).close()
        network = "open"
    except OSError as error:
        network = str(error)

settings = "".join(file.read_text() for file in Path("model").glob("*config.json"))
seen = {"environment": dict(os.environ), "network": network, "files": os.listdir("model"), "settings": settings}
Path("model.gguf").write_text(json.dumps(seen))
