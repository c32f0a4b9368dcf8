"""Runs a line in the Jupyter server's one kernel, starting that if need be, and prints its output."""

import asyncio
import json
import sys
import urllib.request
import uuid

import websockets

address, code = sys.argv[1:]


def kernels(body=None):
    request = urllib.request.Request(f"http://{address}/api/kernels?token=test", body)
    return json.load(urllib.request.urlopen(request))


async def main():
    kernel = (kernels() or [kernels(b"{}")])[0]["id"]
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "1", "version": "5.3"}
    content = {"code": code, "silent": False}
    request = dict(header=header, parent_header={}, metadata={}, content=content, channel="shell")
    url = f"ws://{address}/api/kernels/{kernel}/channels?token=test"
    async with websockets.connect(url, open_timeout=None) as socket:
        await socket.send(json.dumps(request))
        async for text in socket:
            message = json.loads(text)
            if message["msg_type"] == "stream":
                return print(message["content"]["text"])
            if message["msg_type"] == "error":
                sys.exit(message["content"]["evalue"])


asyncio.run(main())
