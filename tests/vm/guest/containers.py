"""podman with published ports: a container as an app, and zso as a container."""

from rig import DEFAULTS, HERE, SystemSite, facts, run, send, wait_until


def empty_root(*programs):
    root = run("mktemp -d -p /var/tmp")
    run(f"chmod 755 {root}; cp {' '.join(programs)} {root}")
    return root


def a_container_with_a_published_port_is_an_app():
    root = empty_root("/usr/local/bin/test-server")
    run(f"podman create --name box -p 127.0.0.1:8031:80 --rootfs {root} /test-server --bind 0.0.0.0:80")
    site = SystemSite("""
        [apps.box]
        user = "root"
        command = "podman start box"
        stopCommand = "podman stop box"
        listen = 8030
        handoff = "proxy"
        upstream = "127.0.0.1:8031"
        ready.http = "/"
        idleTimeout = 2
        stopTimeout = 120
    """)
    for starts in 1, 2:
        assert facts(send(8030), is_direct=False)["pid"] == 1
        site.wait_for("asleep")
        assert run("podman ps -q") == ""
        app = site.app()
        assert (app["starts"], app["lastStop"], app["lastError"]) == (starts, "idle", None), app


def the_static_program_runs_an_empty_container():
    root = empty_root(f"{HERE}/zso", "/usr/local/bin/test-server")
    with open(f"{root}/zso.toml", "w") as file:
        file.write(DEFAULTS + """
            [apps.web]
            command = "/test-server"
            listen = "0.0.0.0:8080"
            idleTimeout = 2
            env.TEST_ROOT = "/tmp"
        """)
    run(f"podman run -d --name zso --user 10001 --read-only -p 127.0.0.1:8032:8080 --rootfs {root} /zso run")
    try:
        wait_until("zso", lambda: "started (pid 1)" in run("podman logs zso"))
        assert facts(send(8032), is_direct=False)["uid"] == 10001
        wait_until("sleep", lambda: "1 asleep" in run("podman exec zso /zso status"))
        facts(send(8032), is_direct=False)
        run("podman stop --time 120 zso")
        assert run("podman inspect --format {{.State.ExitCode}} zso") == "0"
    finally:
        print(run("podman logs zso; podman rm --force zso", check=False))
