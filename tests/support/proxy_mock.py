"""A proxy on loopback that speaks HTTP and SOCKS5, and connects only to the ports that it is given."""

import re
import select
import socket
import socketserver
import threading
from contextlib import suppress


class ProxyMock(socketserver.ThreadingTCPServer):
    """`greetings` holds what each client sent first."""

    daemon_threads = True

    def __init__(self, ports):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ports, self.greetings = ports, []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        self.server.greetings.append(greeting := client.recv(1 << 16))
        if greeting.startswith(b"\x05"):
            client.sendall(b"\x05\x00")
            port = int.from_bytes(client.recv(256)[-2:], "big")
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        else:
            port = int(re.match(rb"CONNECT 127\.0\.0\.1:(\d+)", greeting)[1])
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        if port in self.server.ports:
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                _relay(client, server)


def _relay(client, server):
    while True:
        for source in select.select([client, server], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            (server if source is client else client).sendall(data)
