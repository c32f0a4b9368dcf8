import os

# The workers of one instance share a parent. Its start time is added since pids come round again.
with open(f"/proc/{os.getppid()}/stat") as stat:
    started = stat.read().rpartition(") ")[2].split()[19]
BODY = f"{os.getppid()}-{started}\nhello\n".encode()


def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Length", str(len(BODY)))])
    return [BODY]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": BODY})
