"""What an ordinary user does, with no capability and with Yama limiting ptrace."""

import re
from pathlib import Path

from rig import HERE, Site, body, facts, is_refused, send, wait_until


def the_readme_example_works():
    site = Site()
    site.run("echo Hello > index.html")
    site.run("zso start --listen 8000 --idle-timeout 10 -- python3 -m http.server")
    assert site.app()["starts"] == 0
    assert site.run("curl -sS localhost:8000") == "Hello"
    site.wait_for("asleep")
    app = site.app()
    assert (app["starts"], app["connections"], app["lastStop"]) == (1, 1, "idle"), app
    site.run("zso stop")
    assert is_refused(8000)


def a_bind_is_adopted_though_the_app_polled_its_socket_first():
    # zso must copy the app's epoll for that, which Yama guards.
    Site("""
        [apps.web]
        command = "test-server --epoll-first"
        listen = 8004
    """)
    facts(send(8004, source="127.0.0.2"))


def early_clients_are_moved_to_a_daemon_with_workers():
    # Yama allows only descendants to be traced, and a daemon has left its parent.
    for habits in ["", "--daemonize --workers 2"]:
        site = Site(f"""
            [apps.web]
            command = "test-server --loading {habits}"
            listen = 8001
            ready.notify = true
        """)
        early = [send(8001, source="127.0.0.2") for _ in range(3)]
        journal = site.folder / "journal"
        wait_until("the app", lambda: journal.exists() and "start" in journal.read_text())
        assert site.app()["queued"] == 3
        site.run("touch gate")
        for client in early:
            facts(client)
        facts(send(8001))
        app = site.app()
        assert (app["starts"], app["lastError"]) == (1, None), app
        site.run("zso stop")


def the_unit_tests_of_moves_pass():
    # They are what checks this processor's registers and blocked system calls.
    output = Site().run(f"{HERE}/unit-tests process::tests sys::")
    assert re.search(r"ok\. [1-9]\d* passed", output), output


def private_kb(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


KEEPER = """
import hashlib, http.server, os
data = os.urandom(40_000_000)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.getpid()} {hashlib.md5(data).hexdigest()}".encode())
http.server.ThreadingHTTPServer(("127.0.0.1", 8002), Handler).serve_forever()
"""


def hibernation_gives_memory_back_and_keeps_the_process(kind=Site):
    site = kind("""
        [apps.web]
        command = "python3 keeper.py"
        listen = 8002
        hibernateAfter = 2
    """)
    (site.folder / "keeper.py").write_text(KEEPER)
    first = body(send(8002))
    for _ in range(2):
        site.wait_for("hibernated")
        left = private_kb(first.split()[0])
        assert left < 2000, f"{left} kB"
        assert body(send(8002)) == first
    assert site.app()["lastError"] is None, site.app()


def allow_from_holds():
    site = Site("""
        [apps.web]
        command = "test-server"
        listen = 8003
        allowFrom = ["127.0.0.2"]
    """)

    def stranger_is_served():
        try:
            with send(8003, source="127.0.0.3", timeout=5) as client:
                return client.recv(1) != b""
        except (TimeoutError, ConnectionError):
            return False

    assert not stranger_is_served()
    assert site.app()["starts"] == 0
    facts(send(8003, source="127.0.0.2"))
    assert not stranger_is_served()
    site.run("zso restart")
    assert not stranger_is_served()
    facts(send(8003, source="127.0.0.2"))
