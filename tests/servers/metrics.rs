//! `/metrics`, as Prometheus's own checker reads it.

use crate::rig::{Host, assert_mentions};

const ODD_NAMES: [&str; 6] = ["9lives", "a.b-c_d", "café", "博客", "हिन्दी", "NaN"];

#[test]
fn promtool_accepts_the_metrics_of_apps_with_odd_names_in_every_state() {
    let table = |name| format!("[apps.\"{name}\"]\ncommand = 'false'\nlisten = 0\n");
    let host = Host::serve("test-server", &ODD_NAMES.map(table).concat(), "");
    let project = &host.project;
    host.web.get("/");
    project.zso("stop café").succeeds();
    project
        .app("博客")
        .address(0)
        .send("/")
        .reply()
        .assert_fallback();

    let text = host.admin.get("/metrics").body;
    for name in ODD_NAMES {
        assert_mentions(&text, &[&format!("zso_app_starts_total{{app=\"{name}\"}}")]);
    }
    project.write("metrics.txt", &text);
    let verdict = project.shell("promtool check metrics < metrics.txt");
    assert_eq!(verdict.succeeds().output(), "");

    let manual = include_str!("../../docs/monitoring.md");
    for family in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        assert_mentions(manual, &[family.split(' ').next().unwrap()]);
    }
    let rules = manual
        .split("```yaml\n")
        .find(|block| block.starts_with("groups:"));
    project.write("rules.yml", rules.unwrap().split("```").next().unwrap());
    project.shell("promtool check rules rules.yml").succeeds();
}
