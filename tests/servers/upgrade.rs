//! `zso upgrade` under a real systemd, which holds copies of the sockets.

use crate::rig::{Load, Project};
use crate::systemd::{declare_server, start, with_socket_unit};

#[test]
fn an_upgrade_keeps_the_service_and_what_systemd_holds_for_it() {
    for has_socket_unit in [false, true] {
        for (project, web) in Project::of_each_transport() {
            declare_server(&project, &web, "");
            let systemd = match has_socket_unit {
                true => with_socket_unit(&project, &web),
                false => start(&project),
            };
            let flood = Load::steady(2).against(&web);
            flood.let_pass(20);
            let pid = project.supervisor();
            for _ in 0..2 {
                project.zso("upgrade").succeeds();
                flood.let_pass(20);
            }
            assert_eq!(systemd.show("MainPID"), pid.to_string());
            assert_eq!(systemd.show("SubState"), "running");
            systemd.systemctl("restart zso").succeeds();
            flood.let_pass(20);
            flood.stop();
        }
    }
}
