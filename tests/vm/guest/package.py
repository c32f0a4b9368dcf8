"""The life of the .deb: installed, upgraded under load, through a reboot, and purged."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import HERE, SYSTEM_FILE, USER, RebootWanted, SystemSite, facts, is_refused, run, send, wait_until

WEB = """
    [apps.web]
    command = "test-server"
    listen = 8020
"""


def the_machine_is_as_promised():
    print("\n" + run(". /etc/os-release; echo $PRETTY_NAME, Linux $(uname -rm), $(systemctl --version | head -1)"))
    assert run("cat /proc/1/comm") == "systemd"
    assert run("stat -fc %T /sys/fs/cgroup") == "cgroup2fs"
    assert run("cat /proc/sys/kernel/yama/ptrace_scope") == "1"
    assert "yama" in run("cat /sys/kernel/security/lsm")
    assert os.listdir("/sys/class/net") == ["lo"]
    run(f"useradd --create-home {USER}")


def installing_starts_nothing():
    run(f"dpkg --install {HERE}/zso.deb")
    assert run("systemctl is-active zso", check=False) == "inactive"
    assert run("systemctl is-enabled zso", check=False) == "disabled"
    assert run("systemd-analyze verify --man=no zso.service") == ""


def an_upgrade_under_load_loses_no_client():
    site = SystemSite(WEB)
    old = site.status()["pid"]
    stop, pids = threading.Event(), []

    def ask():
        # The pauses leave most of the one slow core to the upgrade.
        pause = 0
        while not stop.wait(pause):
            start = time.monotonic()
            pids.append(facts(send(8020))["pid"])
            pause = min(1, 10 * (time.monotonic() - start))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(4)]

        def wait_for_answers():
            goal = len(pids) + 20
            wait_until("answers", lambda: len(pids) >= goal or any(client.done() for client in clients))

        try:
            wait_for_answers()
            run(f"dpkg --install {HERE}/zso-next.deb")
            wait_for_answers()
        finally:
            stop.set()
        for client in clients:
            client.result()
    new = site.status()["pid"]
    assert new != old and os.readlink(f"/proc/{new}/exe") == "/usr/bin/zso"
    assert pids[0] != pids[-1]
    print(f"{len(pids)} clients were served")


def reboot_with_both_units_enabled():
    SystemSite(WEB)
    run("systemctl enable zso")
    run(f"mkdir -p .config/zso; echo '{WEB.replace('8020', '8021')}' > .config/zso/zso.toml", USER, f"/home/{USER}")
    run(f"loginctl enable-linger {USER}")
    user_units = "XDG_RUNTIME_DIR=/run/user/$(id -u) systemctl --user"
    wait_until("the user's systemd", lambda: run(f"{user_units} is-system-running", USER, check=False) == "running")
    run(f"{user_units} enable --now zso", USER)
    facts(send(8020, "/say/before-the-reboot"))
    facts(send(8021))
    raise RebootWanted


def after_the_reboot_both_serve():
    assert run("systemctl is-active zso") == "active"
    facts(send(8020))
    assert "out before-the-reboot" in run("zso logs web")
    last_boot = run("journalctl --boot=-1 -u zso")
    assert "Deactivated successfully" in last_boot.split("before-the-reboot")[-1], last_boot
    wait_until("the user's zso", lambda: not is_refused(8021))
    facts(send(8021))
    assert "running" in run("zso status -c ~/.config/zso/zso.toml", USER)
    run("XDG_RUNTIME_DIR=/run/user/$(id -u) systemctl --user disable --now zso", USER)


def a_purge_leaves_only_the_file():
    SystemSite(WEB)
    run("systemctl enable zso")
    facts(send(8020))
    assert os.listdir("/var/lib/zso")
    run("dpkg --purge zso")
    assert is_refused(8020)
    assert run("pgrep -l 'zso|test-server'", check=False) == ""
    left = run("find /etc /usr /var/lib /var/log /run -name '*zso*'").split()
    assert sorted(map(Path, left)) == [SYSTEM_FILE.parent, SYSTEM_FILE], left
