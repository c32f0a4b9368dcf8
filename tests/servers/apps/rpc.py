"""A gRPC server with no handler for TERM, or with an address, its client."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

import app


def watch(request, context):
    yield b"working"
    app.hold()
    yield b"hello"


if len(sys.argv) > 1:
    with grpc.insecure_channel(sys.argv[1]) as channel:
        for message in channel.unary_stream("/Test/Watch")(b""):
            print(message.decode(), flush=True)
else:
    methods = {"Watch": grpc.unary_stream_rpc_method_handler(watch)}
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Test", methods)])
    server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
    server.start()
    server.wait_for_termination()
