import os
import time

# The workers of one instance share a parent. Its start time is added since pids come round again.
with open(f"/proc/{os.getppid()}/stat") as stat:
    started = stat.read().rpartition(") ")[2].split()[19]
BODY = f"{os.getppid()}-{started}\nhello\n".encode()


def hold():
    """Says so in the test's journal, and returns once the test opens its gate."""
    root = os.environ["TEST_ROOT"]
    with open(f"{root}/journal", "a") as journal:
        journal.write(f"{os.getpid()} hold\n")
    while not os.path.exists(f"{root}/gate"):
        time.sleep(0.02)


def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/hold":
        hold()
    start_response("200 OK", [("Content-Length", str(len(BODY)))])
    return [BODY]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        if scope["path"] == "/hold":
            import asyncio  # Slow to load, and a flood starts thousands of WSGI workers.

            await asyncio.to_thread(hold)
        length = (b"content-length", b"%d" % len(BODY))
        await send({"type": "http.response.start", "status": 200, "headers": [length]})
        await send({"type": "http.response.body", "body": BODY})
