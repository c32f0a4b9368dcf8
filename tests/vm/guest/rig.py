"""What the checks share: commands, clients, and a zso of an ordinary user or of the system."""

import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
# Emulation is slow, and slower on a busy machine.
PATIENCE = 300
USER = "alice"
SYSTEM_FILE = Path("/etc/zso/zso.toml")
DEFAULTS = f"[defaults]\nstartTimeout = {PATIENCE}\n"

sites = []


class RebootWanted(Exception):
    pass


def run(command, user=None, cwd="/", check=True):
    """Returns what a shell command printed, on both streams."""
    env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": f"/home/{user}" if user else "/root"}
    done = subprocess.run(
        command, shell=True, cwd=cwd, env=env, user=user, group=user, extra_groups=[], timeout=PATIENCE,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )
    assert done.returncode == 0 or not check, f"{command}: exit {done.returncode}\n{done.stdout}"
    return done.stdout.strip()


def wait_until(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.25)


def send(port, path="/", source="127.0.0.1", timeout=PATIENCE):
    client = socket.create_connection(("127.0.0.1", port), timeout, (source, 0))
    client.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
    return client


def body(client):
    with client, client.makefile() as stream:
        reply = stream.read()
    assert reply.split(" ")[1:2] == ["200"], repr(reply)
    return reply.split("\n\n", 1)[1]


def facts(client, is_direct=True):
    """What the test server says of itself. It must have seen this very client, and no relay."""
    own = "%s:%d" % client.getsockname()
    found = json.loads(body(client).splitlines()[1])
    assert found["peer"] == own or not is_direct, (found["peer"], own)
    return found


def is_refused(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) != 0


class Site:
    """A folder of the ordinary user, with a zso started on `apps` if there are any."""

    user = USER

    def __init__(self, apps=None):
        self.folder = Path(tempfile.mkdtemp(dir=f"/home/{USER}"))
        run(f"chown {USER}: {self.folder}")
        sites.append(self)
        if apps:
            self.start(DEFAULTS + apps)

    def start(self, text):
        (self.folder / "zso.toml").write_text(text)
        self.run("zso start")

    def stop(self):
        self.run("zso stop --now", check=False)

    def run(self, command, check=True):
        return run(command, self.user, self.folder, check)

    def status(self):
        return json.loads(self.run("zso status --json"))

    def app(self, name=None):
        return next(app for app in self.status()["apps"] if name in (None, app["name"]))

    def wait_for(self, state, name=None):
        wait_until(f"the state {state}", lambda: self.app(name)["state"] == state)


class SystemSite(Site):
    """The packaged system unit. Its apps run in the folder, as the ordinary user."""

    user = None

    def start(self, text):
        SYSTEM_FILE.write_text(text.replace(DEFAULTS, f"{DEFAULTS}user = '{USER}'\ndir = '{self.folder}'\n"))
        run("systemctl start zso")

    def stop(self):
        run("systemctl stop zso", check=False)


def clean_up(failed):
    while sites:
        site = sites.pop()
        if failed:
            print(site.run("zso status; zso logs", check=False))
        site.stop()
