//! The control socket answers whatever it is sent, once, and the app does not notice.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};
use serde_json::{Value, json};

use crate::rig::{Address, serve};

/// A request that leaves a running app as it is, with any names.
fn request() -> impl Strategy<Value = String> {
    let names = vec(prop_oneof![Just("web".to_owned()), "(?s:.){0,9}"], 0..3);
    let order = select(&["start", "wake", "dance"][..]);
    (names, proptest::option::of(order), any::<bool>()).prop_map(|(apps, order, details)| {
        match order {
            Some(order) => json!({ "order": { "order": order, "apps": apps } }),
            None => json!({ "status": { "apps": apps, "details": details } }),
        }
        .to_string()
    })
}

fn garbled() -> impl Strategy<Value = String> {
    (
        request(),
        0..60_usize,
        0..4_usize,
        "[\\[\\]{}\",:\\\\0a]{0,3}|\\[{500}",
    )
        .prop_map(|(text, at, cut, insert)| {
            let (before, after) = (text.chars().take(at), text.chars().skip(at + cut));
            before.chain(insert.chars()).chain(after).collect()
        })
}

#[test]
fn any_line_gets_replies_of_which_only_the_last_ends_the_exchange() {
    let (project, web) = serve("test-server", "");
    let pid = web.get("/").pid();
    project.wait_for_state("web", "running");
    let mut files = project.state_files().into_iter();
    let control = Address::Unix(files.find(|file| file.ends_with("control.sock")).unwrap());

    let config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&prop_oneof![request(), garbled()], |line| {
        let mut caller = control.connect();
        caller.say(&format!("{line}\n"));
        let ends = Vec::from_iter(caller.rest().lines().map(|reply| {
            let reply: Value = serde_json::from_str(reply).unwrap();
            reply == "end" || reply["refused"].is_string() || reply["unknownApp"].is_object()
        }));
        prop_assert_eq!(
            ends.iter().position(|&ends| ends).map(|last| last + 1),
            Some(ends.len())
        );
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(web.get("/").pid(), pid);
}
