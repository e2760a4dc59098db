"""A TCP relay on loopback, which stands for one site's way to another and can be made to fail."""

import socket
import threading
import time
from contextlib import suppress

_BLOCK_BYTES = 2**16


class Relay:
    """Direction 0 leads from the caller to the listener, and 1 back."""

    def __init__(self, port: int) -> None:
        self._target = port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        #: Whether nothing passes in each direction, with no word to either end.
        self.is_cut = [False, False]
        #: After how many more bytes in each direction the connection is reset, in the middle of whatever passes.
        self.resets_after: list[int | None] = [None, None]
        self.captured: list[bytes] | None = None
        self._is_closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        _end(self._server)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._server.accept()[0]], daemon=True).start()

    def _connect(self, caller: socket.socket) -> None:
        try:
            listener = socket.create_connection(("127.0.0.1", self._target))
        except OSError:
            _end(caller)
            return
        for end in caller, listener:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._pass, args=[listener, caller, 1], daemon=True).start()
        self._pass(caller, listener, 0)

    def _pass(self, source: socket.socket, sink: socket.socket, direction: int) -> None:
        with suppress(OSError):
            while self._wait(direction) and (data := source.recv(_BLOCK_BYTES)) and self._wait(direction):
                if self.captured is not None:
                    self.captured.append(data)
                if (left := self.resets_after[direction]) is not None:
                    self.resets_after[direction] = left - len(data) if left > len(data) else None
                    if left <= len(data):
                        sink.sendall(data[:left])
                        break
                sink.sendall(data)
        self._wait(direction)
        _end(source), _end(sink)  # type: ignore[func-returns-value]

    def _wait(self, direction: int) -> bool:
        while self.is_cut[direction] and not self._is_closed:
            time.sleep(0.02)
        return not self._is_closed


def _end(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
