"""Connects as a browser does ahead of need, and asks for /peer once the test opens its gate."""

import socket
import sys

import app

server = socket.create_connection((sys.argv[1], int(sys.argv[2])))
app.hold()
server.sendall(b"GET /peer HTTP/1.0\r\n\r\n")
print(server.makefile().read().splitlines()[-1])
print("%s:%d" % server.getsockname())
