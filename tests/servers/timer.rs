//! The manual's timer for `zso wake --for`, under a real systemd.

use crate::manager::{Manager, shipped};
use crate::rig::declare;

const MANUAL: &str = include_str!("../../docs/lifecycle.md");

#[test]
fn the_units_verify_and_keep_the_app_awake() {
    let (project, _) = declare("test-server", "idleTimeout = 0.1");
    let systemd = Manager::boot(&project, "zso.service");
    let blocks = MANUAL.split("```ini\n# /etc/systemd/system/").skip(1);
    let units = blocks.filter_map(|rest| rest.split("```").next()?.split_once('\n'));
    let mut names = Vec::new();
    for (name, text) in units {
        systemd.add(name, text);
        names.push(project.write(name, text).display().to_string());
    }
    assert_eq!(names.len(), 2);
    names.push(
        project
            .write("zso.service", shipped("zso.service"))
            .display()
            .to_string(),
    );
    let verify = format!("systemd-analyze --man=no verify {}", names.join(" "));
    assert_eq!(systemd.inside(&verify).succeeds().output(), "");

    systemd.systemctl("start zso wake-web.timer").succeeds();
    systemd.systemctl("start wake-web.service").succeeds();
    let status = systemd.inside("zso status web -c /etc/zso/zso.toml");
    status
        .succeeds()
        .says(&["running", "zso wake --for, for another"]);
}
