"""Sends one message, and prints those that come until the server closes."""

import asyncio
import sys

import websockets


async def main():
    async with websockets.connect(sys.argv[1], ping_interval=None) as socket:
        await socket.send("go")
        async for message in socket:
            print(message, flush=True)


asyncio.run(main())
