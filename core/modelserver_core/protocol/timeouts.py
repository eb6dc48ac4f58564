"""The timeouts on which pods, the gateway and the operator must agree, each with its reason."""

from typing import Final

SERVER_KEEP_ALIVE_SECONDS: Final = 75
"""How long a pod or the gateway keeps an idle connection open.

It is longer than the 60 s after which common proxies close theirs, so the proxy is the side that closes, and never
sends a request on a connection that is just being closed.
"""

CLIENT_KEEP_ALIVE_SECONDS: Final = 60
"""How long the gateway keeps an idle connection to a pod. It is shorter than the pod's, for the same reason."""

HEARTBEAT_SECONDS: Final = 5.0
"""How often a quiet stream gets a comment, so that proxies do not close it while it queues or its prefill runs."""

STREAM_SILENCE_SECONDS: Final = 3 * HEARTBEAT_SECONDS
"""How long a pod's stream may be silent before the gateway fails over.

A pod sends a heartbeat only after a whole period with no frame, so a healthy stream can be silent for two periods.
"""

CLIENT_STALL_SECONDS: Final = 60
"""How long the gateway waits for a client to send its body, or to read a frame, over HTTP and WebSocket alike.

A stalled client holds the gateway's memory and a replica's slot.
"""

POD_LAME_DUCK_SECONDS: Final = 3
"""How long a pod that is told to stop still accepts connections, until kube-proxy on every node has heard of it."""

GATEWAY_LAME_DUCK_SECONDS: Final = POD_LAME_DUCK_SECONDS + 2
"""The same for a gateway. The operator points sleeping models' Services at it, and hears up to two seconds later."""

WAIT_QUEUE_REPORT_SECONDS: Final = 2
"""How often a gateway repeats its list of waiting requests, so the operator can tell an idle one from a dead one."""

HANDOVER_SECONDS: Final = 1
"""How long clients get to leave their open connections to the server of `run`, once a gateway has its socket."""
