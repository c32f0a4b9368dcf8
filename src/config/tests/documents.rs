use std::sync::Arc;

use super::*;
use crate::config::schema::keys::{KEYS, KeyDefault};

fn shown(app: &AppConfig, key: &str) -> Option<String> {
    app.describe()
        .into_iter()
        .find(|(name, _)| name == key)
        .map(|(_, value)| value)
}

#[test]
fn an_unknown_key_gets_its_line_and_the_nearest_known_one() {
    let message = TestDir::new()
        .load(format!("{WEB}idleTimout = 5"))
        .unwrap_err()
        .to_string();
    let expected =
        "zso.toml:4: unknown key \"idleTimout\" in [apps.web]\n  did you mean \"idleTimeout\"?";
    assert!(message.ends_with(expected), "{message}");
}

#[test]
fn a_path_below_the_working_directory_is_shown_relative() {
    let error = load(&std::env::current_dir().unwrap().join("absent/zso.toml")).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("absent/zso.toml: cannot read")
    );
}

#[test]
fn a_file_as_people_type_it_reads_as_a_clean_one() {
    let folder = TestDir::new();
    let clean = "[defaults]\nidleTimeout = 60\n[apps.web]\ncommand = 'server'\nlisten = 80\nmaxRequests = 100\nhandoff = 'fds'\n";
    let typed = "\u{feff}[Defaults]\r\nIDLE_TIMEOUT = '1 Min'\r\n[APPS.web]\r\nCommand = '''\r\nserver\r\n'''\r\nlisten = ' 80 '\r\nmax-requests = '100'\r\nHandOff = 'FDS'";
    assert_eq!(folder.load(typed).unwrap(), folder.load(clean).unwrap());
}

#[test]
fn values_may_be_written_in_several_ways() {
    for (key, forms, expected) in [
        (
            "socketMode",
            &["'0640'", "'640'", "640", "0o640", "'0o640'"][..],
            "0640",
        ),
        (
            "stopSignal",
            &["'INT'", "'sigint'", "'SigInt'", "2", "'2'"],
            "INT",
        ),
        (
            "stopTimeout",
            &["0", "0.0", "'0s'", "'OFF'", "false", "'false'"],
            "off",
        ),
        ("drainQuiet", &["1.5", "'1.5'", "'1500ms'"], "1.5 s"),
        ("maxRequests", &["1000", "1_000", "1e3", "'1000'"], "1000"),
        ("logSize", &["1048576", "'1mib'", "'1024 KiB'"], "1 MiB"),
        ("backlog", &["128", "'128'"], "128"),
        ("appPort", &["3000", "'3000'"], "3000"),
    ] {
        for form in forms {
            assert_eq!(
                shown(&web(&format!("{key} = {form}")), key).unwrap(),
                expected,
                "{form}"
            );
        }
    }
}

#[test]
fn a_bad_key_of_an_app_gets_its_line_and_cause() {
    for (keys, line, cause) in [
        ("idle_timeout = 1\nIdleTimeout = 2", 5, "are the same key"),
        ("listen = 1", 4, "\"listen\" is already set"),
        ("idleTimeout = '5M'", 4, "minutes or months"),
        ("idleTimeout = -1", 4, "negative"),
        ("idleTimeout = nan", 4, "not a duration"),
        ("idleTimeout = 1e18", 4, "100 years"),
        ("idleTimeout = [1]", 4, "found a list"),
        ("idleTimeout = 90s", 4, "needs quotes"),
        ("socketMode = 0660", 4, "needs quotes"),
        ("socketMode = 689", 4, "octal"),
        ("dir = “/srv”", 4, "curly"),
        ("dir = \"a\\d\"", 4, "single quotes"),
        ("dir = \"a\\u0000\"", 4, "NUL"),
        ("dir = '~bob/x'", 4, "another user"),
        ("stopSignal = 'stop'", 4, "does not end a process"),
        ("stopSignal = 'TREM'", 4, "did you mean \"TERM\"?"),
        ("handoff = 'fdz'", 4, "did you mean \"fds\"?"),
        ("appPort = 0", 4, "from 1 to 65535"),
        ("appPort = 65536", 4, "more than 65535"),
        ("env = ['A=b']", 4, "expected a table"),
        ("[apps.web.env]\nA = 1\n'B=' = 2", 6, "name of a variable"),
        ("[apps.web.env]\nA = 1\nB = \"\\u0000\"", 6, "NUL"),
    ] {
        assert_refused(
            TestDir::new().load(format!("{WEB}{keys}")),
            &format!("zso.toml:{line}"),
            cause,
        );
    }
}

#[test]
fn a_bad_table_gets_its_line_and_cause() {
    for (text, line, cause) in [
        ("", 1, "has no apps"),
        ("[defaults]\nidleTimeout = 1\n[apps]", 1, "has no apps"),
        ("\ncommand = 'x'", 2, "below a header"),
        ("[web]\ncommand = 'x'", 1, "did you mean [apps.web]?"),
        ("[app.web]\ncommand = 'x'", 1, "did you mean \"apps\"?"),
        ("[[apps]]\ncommand = 'x'", 1, "such as [apps.web]"),
        ("[apps]\ncommand = 'x'", 2, "such as [apps.web]"),
        (
            "[apps.example.com]\ncommand = 'x'",
            1,
            "[apps.\"example.com\"]",
        ),
        ("[apps.café]", 1, "in quotes"),
        ("\n[apps.'../x']", 2, "must start with a letter"),
        ("\n[apps.a]\nlisten = 1", 2, "has no \"command\""),
        ("\n[apps.a]\ncommand = 'x'", 2, "has no \"listen\""),
        ("[defaults]\nlisten = 1", 2, "cannot be in [defaults]"),
        ("[apps.a]\ncommand = ' # later'", 2, "is empty"),
        ("[apps.a]\ncommand = []", 2, "is empty"),
        ("[apps.a]\ncommand = 'x \"y'", 2, "never closed"),
        ("[apps.a]\nlisten = []", 2, "no address"),
        ("[apps.a]\nlisten = [\n1,\n'x']", 4, "not a port"),
        ("[apps.a]\nlisten = { 'a:b' = 1 }", 2, "LISTEN_FDNAMES"),
        (
            "[apps.a]\ncommand = 'x'\nlisten = 'unix:s'\nappPort = 1",
            4,
            "needs a TCP",
        ),
        (
            "[apps.a]\ncommand = 'x'\nlisten = 1\nsocketMode = 600",
            4,
            "needs a Unix socket",
        ),
    ] {
        assert_refused(
            TestDir::new().load(text),
            &format!("zso.toml:{line}"),
            cause,
        );
    }
}

#[test]
fn two_apps_on_one_address_are_both_named() {
    for listen in ["'localhost:8080'", "'*:8080'", "'unix:./web.sock'"] {
        let text = format!("{WEB}[apps.api]\ncommand = 'x'\nlisten = {listen}");
        for app in ["\"web\"", "\"api\""] {
            assert_refused(TestDir::new().load(&text), "zso.toml:6", app);
        }
    }
}

#[test]
fn apps_and_named_sockets_keep_the_order_of_the_file() {
    let config = TestDir::new()
        .load(format!(
            "{WEB}[apps.api]\ncommand = 'x'\nlisten = {{ web = 0, admin = 0 }}"
        ))
        .unwrap();
    assert_eq!(
        shown(&config.apps[1], "listen").unwrap(),
        "web = 127.0.0.1:0, admin = 127.0.0.1:0"
    );
}

#[test]
fn env_adds_to_the_defaults_and_shows_only_names() {
    let app =
        web("env = { b = 1.10, C = true, D = 8 }\n[defaults.env]\nA = 'kept'\nb = 'replaced'");
    let env: Vec<_> = app
        .home
        .env
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    assert_eq!(env, ["A=kept", "b=1.10", "C=true", "D=8"]);
    assert_eq!(shown(&app, "env").unwrap(), "A, b, C, D");
}

#[test]
fn an_app_can_undo_a_default() {
    let app = web("idleTimeout = 0\nenvFile = ''\n[defaults]\nidleTimeout = 5\nenvFile = '.env'");
    assert_eq!(app.settings.idle_timeout, None);
    assert_eq!(app.home.env_file, None);
}

#[test]
fn only_the_word_everyone_lifts_allow_from() {
    let load = |value| {
        let app = format!("[apps.a]\nallowFrom = {value}\ncommand = 'x'\nlisten = 1");
        TestDir::new().load(app + "\n[defaults]\nallowFrom = 'localhost'")
    };
    assert_eq!(
        load("'Everyone'").unwrap().apps[0].settings.allow_from,
        None
    );
    for value in ["false", "'never'", "'off'", "''", "[]"] {
        assert_refused(load(value), "zso.toml:2", "bad allowFrom");
    }
}

#[test]
fn a_default_app_port_skips_apps_with_no_tcp_address() {
    let text =
        format!("{WEB}[apps.a]\ncommand = 'x'\nlisten = 'unix:a'\n[defaults]\nappPort = 3000");
    let apps = TestDir::new().load(text).unwrap().apps;
    assert_eq!(apps[0].settings.app_port.unwrap().get(), 3000);
    assert_eq!(apps[1].settings.app_port, None);
}

#[test]
fn dir_starts_at_the_file_and_other_paths_at_dir() {
    let folder = TestDir::new();
    let app = &folder
        .load(format!(
            "{WEB}dir = './site/'\n[defaults]\nenvFile = '.env'"
        ))
        .unwrap()
        .apps[0];
    let site = folder.path().join("site");
    assert_eq!(app.home.dir.as_os_str(), site);
    assert_eq!(app.home.env_file, Some(site.join(".env")));
    assert_eq!(
        app.listen[1].address.to_string(),
        format!("unix:{}/web.sock", site.display())
    );
    assert_eq!(
        web("dir = '~/site'").home.dir,
        std::env::home_dir().unwrap().join("site")
    );
}

fn many_apps(count: usize) -> String {
    (0..count)
        .map(|n| format!("[apps.a{n}]\ncommand = 'x'\nlisten = 'unix:{n}'\n"))
        .collect()
}

#[test]
fn ten_thousand_apps_share_their_settings() {
    let apps = TestDir::new().load(many_apps(10_000)).unwrap().apps;
    assert_eq!(apps.len(), 10_000);
    assert!(
        apps.iter()
            .all(|app| Arc::ptr_eq(&app.settings, &apps[0].settings))
    );
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let folder = TestDir::new();
    assert_refused(
        folder.load(vec![b'#'; (16 << 20) + 1]),
        "zso.toml",
        "larger than 16 MiB",
    );
    assert_refused(
        folder.load(format!("\na = {}{}", "[".repeat(9999), "]".repeat(9999))),
        "zso.toml:2",
        "nested too deeply",
    );
    assert_refused(
        folder.load(format!("\n{}a = 1", "a.".repeat(9999))),
        "zso.toml:2",
        "nested too deeply",
    );
    for (item, limit) in [("{},", 500_000), ("1,", 2_000_000)] {
        let dense = format!("a = [{}]", item.repeat(limit));
        assert_refused(
            folder.load(dense),
            "zso.toml:1",
            &format!("more than {limit}"),
        );
    }
    let empty_apps: String = (0..=100_000).map(|n| format!("[apps.{n}]\n")).collect();
    assert_refused(
        folder.load(empty_apps),
        "zso.toml:100001",
        "more than 100000 apps",
    );
    let copied = format!(
        "{}[defaults.env]\nA = '{}'",
        many_apps(200),
        "x".repeat(1 << 20)
    );
    assert_refused(folder.load(copied), "zso.toml:382", "larger than 128 MiB");
}

#[test]
fn each_stated_default_is_the_one_in_force() {
    for key in KEYS {
        if let KeyDefault::Literal(default) = key.default {
            let stated = web(&format!("dir = '/'\n{} = '{default}'", key.name));
            assert_eq!(stated, web("dir = '/'"), "{}", key.name);
        }
    }
}
