"""Runs the checks in order, and goes on after the reboot that one of them asks for."""

import json
import sys
import time
import traceback
from pathlib import Path

import as_user
import package
import service
from rig import HERE, RebootWanted, clean_up, run

ALWAYS = [package.the_machine_is_as_promised, package.installing_starts_nothing]
CHECKS = ALWAYS + [
    as_user.the_readme_example_works,
    as_user.a_bind_is_adopted_though_the_app_polled_its_socket_first,
    as_user.early_clients_are_moved_to_a_daemon_with_workers,
    as_user.the_unit_tests_of_moves_pass,
    as_user.hibernation_gives_memory_back_and_keeps_the_process,
    as_user.allow_from_holds,
    service.the_system_unit_runs_an_app_as_its_user,
    service.an_app_of_another_user_hibernates,
    service.min_free_memory_sees_the_units_memory_max,
    service.a_killed_zso_comes_back_with_its_sockets,
    package.an_upgrade_under_load_loses_no_client,
]
# The arm64 image has no container engine.
if Path("/usr/bin/podman").exists():
    import containers

    CHECKS += [
        containers.a_container_with_a_published_port_is_an_app,
        containers.the_static_program_runs_an_empty_container,
    ]
CHECKS += [package.reboot_with_both_units_enabled, package.after_the_reboot_both_serve, package.a_purge_leaves_only_the_file]

words = (HERE / "chosen").read_text().split() or [""]
progress = HERE / "results.json"
results = json.loads(progress.read_text()) if progress.exists() else {}
for check in CHECKS:
    name = check.__name__
    if name in results or not (check in ALWAYS or any(word in name for word in words)):
        continue
    start = time.monotonic()
    try:
        check()
        results[name] = True
    except RebootWanted:
        progress.write_text(json.dumps(results | {name: True}))
        print("\nrebooting")
        sys.exit()
    except Exception:
        results[name] = False
        traceback.print_exc()
        print(run("journalctl -n 30 --no-pager", check=False))
    clean_up(failed=not results[name])
    print(f"{'ok' if results[name] else 'FAILED'} {name} ({time.monotonic() - start:.0f} s)")

passed = sum(results.values())
print(f"{passed} passed, {len(results) - passed} failed")
