"""Sends TLS 1.3's Finished and a request in one packet, so the session tickets come after both."""

import socket
import ssl
import sys

context = ssl.create_default_context(cafile="cert.pem")
context.minimum_version = ssl.TLSVersion.TLSv1_3
incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
tls = context.wrap_bio(incoming, outgoing, server_hostname="127.0.0.1")
server = socket.create_connection(tuple(sys.argv[1].split(":")))


def complete(step):
    while True:
        try:
            return step()
        except ssl.SSLWantReadError:
            server.sendall(outgoing.read())
            incoming.write(server.recv(65536) or sys.exit("the connection was closed"))


complete(tls.do_handshake)
tls.write(b"GET /hold HTTP/1.0\r\n\r\n")
print(complete(tls.read).decode())
