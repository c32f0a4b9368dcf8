"""The packaged system unit, under systemd as the first process."""

import pwd

from as_user import hibernation_gives_memory_back_and_keeps_the_process
from rig import SYSTEM_FILE, USER, SystemSite, facts, is_refused, run, send, wait_until


def the_system_unit_runs_an_app_as_its_user():
    site = SystemSite("""
        [apps.web]
        command = "test-server"
        listen = 80
    """)
    assert facts(send(80, "/say/hello"))["uid"] == pwd.getpwnam(USER).pw_uid
    wait_until("the journal", lambda: "out hello" in run("journalctl -u zso"))
    wait_until("the unit's status", lambda: "1 running (web)" in run("systemctl status zso"))

    SYSTEM_FILE.write_text(SYSTEM_FILE.read_text() + "env.EDIT = 'new'\n")
    run("systemctl reload zso")
    assert facts(send(80))["env"]["EDIT"] == "new"
    assert site.app()["lastError"] is None, site.app()

    run("systemctl stop zso")
    assert run("systemctl show zso --value -p Result") == "success"
    assert is_refused(80)
    assert run("pgrep test-server", check=False) == ""


def an_app_of_another_user_hibernates():
    hibernation_gives_memory_back_and_keeps_the_process(SystemSite)


def min_free_memory_sees_the_units_memory_max():
    # The machine has over 1 GB free throughout, so only the unit's limit can stop an app.
    run("systemctl set-property --runtime zso MemoryMax=300M")
    site = SystemSite("""
        [limits]
        minFreeMemory = "120MB"
        [apps.reports]
        command = "test-server"
        listen = 8010
        priority = "low"
        [apps.api]
        command = "test-server"
        listen = 8011
    """)
    facts(send(8010, "/grow/120"))
    api = facts(send(8011))["pid"]
    assert site.app("reports")["state"] == "running"
    facts(send(8011, "/grow/100"))
    site.wait_for("asleep", "reports")
    assert site.app("reports")["lastStop"] == "pressure"
    assert facts(send(8011))["pid"] == api
    assert "oom_kill 0" in run("cat /sys/fs/cgroup/system.slice/zso.service/memory.events")
    run("systemctl set-property --runtime zso MemoryMax=infinity")


def a_killed_zso_comes_back_with_its_sockets():
    site = SystemSite("""
        [apps.web]
        command = "test-server"
        listen = 8012
    """)
    old = site.status()["pid"]
    run(f"kill -KILL {old}")
    facts(send(8012))
    assert site.status()["pid"] != old
