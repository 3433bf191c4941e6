"""Asks shedder about each call to a gRPC server that has no proxy. Copy this file, and then:

    grpc.server(pool, interceptors=[Shedder(port=9474)])
"""

import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

PATIENCE_SECONDS = 0.04
# Calls are intercepted one at a time, so a daemon that hangs must not be waited for on each.
REST_SECONDS = 1.0
NOT_PASSED = ("x-forwarded-", "content-", "transfer-encoding", "connection", "expect", "upgrade")


class Shedder(grpc.ServerInterceptor):
    """It runs before a call waits for a thread, so a refusal is quick however long that queue is."""

    def __init__(self, port: int) -> None:
        self._address = ("127.0.0.1", port)
        self._connection: socket.socket | None = None
        self._rest_until = 0.0
        self._refusers = ThreadPoolExecutor(1)

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], grpc.RpcMethodHandler | None],
        details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler | None:
        answer = self._ask(details)
        if "grpc-status" not in answer:
            return continuation(details)

        def refuse(_: Iterator[bytes], context: grpc.ServicerContext) -> None:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", answer["grpc-retry-pushback-ms"])])
            context.abort(grpc.StatusCode.UNAVAILABLE, answer["grpc-message"])

        refuse.experimental_thread_pool = self._refusers  # type: ignore[attr-defined]
        return grpc.stream_unary_rpc_method_handler(refuse)

    def _ask(self, details: grpc.HandlerCallDetails) -> dict[str, str]:
        """The answer's headers. There are none if shedder is absent or slow."""
        if time.monotonic() < self._rest_until:
            return {}
        # A method's name is the client's text, and must not become a header of its own.
        method = details.method.encode("unicode_escape").decode()
        lines = ["POST / HTTP/1.1", "Content-Type: application/grpc", f"X-Forwarded-Uri: {method}"]
        lines += [
            f"{name}: {value}"
            for name, value in details.invocation_metadata
            if isinstance(value, str) and value.isprintable() and not name.startswith(NOT_PASSED)
        ]
        was_open = self._connection is not None
        try:
            head = self._exchange("\r\n".join([*lines, "", ""]).encode())
        except OSError as error:
            if self._connection:
                self._connection.close()
            self._connection = None
            if was_open and isinstance(error, ConnectionError):
                # shedder closes a connection that idles.
                return self._ask(details)
            self._rest_until = time.monotonic() + REST_SECONDS
            return {}
        return {name.lower(): value for name, _, value in (line.partition(": ") for line in head.splitlines())}

    def _exchange(self, question: bytes) -> str:
        self._connection = self._connection or socket.create_connection(self._address, PATIENCE_SECONDS)
        self._connection.sendall(question)
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (more := self._connection.recv(4096)):
                raise ConnectionResetError
            head += more
        return head.decode()
