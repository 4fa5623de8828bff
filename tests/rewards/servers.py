"""A loopback reward server, independent of ours, that misbehaves on request."""

import json
import socket
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TIMEOUT = 1000  # for clients of a server with a clock, which it moves this far when it stalls


def by_length(body):
    return {"error_code": 0, "error_msg": "Success", "score": [len(text) / 8 for text in body["response"]]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def _with_scores(make):
    return lambda handler, body: handler.reply(200, {"error_code": 0, "score": make(len(body["response"]))})


def _hang(handler, body):
    handler.server.owner.let_time_run_out()
    handler.server.owner.stopped.wait()
    handler.close_connection = True


def _trickle(handler, body):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
    for _ in range(10):  # never silent for as long as the time-out
        handler.wfile.write(b" ")
        handler.server.owner.clock.advance(TIMEOUT / 10)
    while not handler.server.owner.stopped.wait(0.02):
        handler.wfile.write(b" ")


def _reset(handler, body):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.connection.close()
    handler.close_connection = True


def _raw(content):
    def send(handler, body):
        handler.wfile.write(content)
        handler.close_connection = True

    return send


FAULTS = {
    "hang": _hang,
    "trickle": _trickle,
    "reset": _reset,
    "429": lambda handler, body: handler.reply(429, {}, {"Retry-After": "0"}),
    "500 with scores": lambda handler, body: handler.reply(500, by_length(body)),
    "garbage": lambda handler, body: handler.reply(200, b"<html>\xff\x1b[2J</html>"),
    "not http": _raw(b"SSH-2.0-OpenSSH\r\n\r\n"),
    "cut short": _raw(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"score": [1'),
    "error code": lambda handler, body: handler.reply(
        200, {"error_code": 500, "error_msg": "broke", "score": [0] * len(body["response"])}
    ),
    "wrong length": _with_scores(lambda count: [0] * (count + 1)),
    "nan": _with_scores(lambda count: [float("nan")] * count),
    "null": _with_scores(lambda count: [None] * count),
    "text": _with_scores(lambda count: ["1"] * count),
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.owner.connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with owner.lock:
            owner.requests.append({"body": body, "path": self.path, "headers": self.headers, "at": time.monotonic()})
            fault = owner.fault(len(owner.requests) - 1)
        if fault:
            FAULTS.get(fault, fault)(self, body)
        else:
            self.reply(200, owner.answer(body))

    def reply(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class Server:
    """`fault(n)` gives what to do with request n: None, the name of a fault, or a function of handler and body."""

    def __init__(self, answer=by_length, fault=lambda number: None, clock=None):
        self.answer, self.fault, self.clock = answer, fault, clock
        self.requests, self.connections, self.lock = [], [], threading.Lock()
        self.port = 0

    def let_time_run_out(self):
        if self.clock:
            self.clock.advance(TIMEOUT)

    def start(self):
        self.stopped = threading.Event()
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.owner, self.port = self, self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self, *exception):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    __enter__, __exit__ = start, stop
