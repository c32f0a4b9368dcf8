//! What holds for every input of each parser.

use std::net::Ipv4Addr;

use proptest::prelude::*;
use toml::Value;

use super::{Etc, service};

const INETD: &str = "127.0.0.1:\nssh stream tcp,sndbuf=1k nowait.9 root.root /sbin/tcpd sshd -i\n\
                     [::1],gate:tftp dgram udp6 wait root /sbin/tftpd tftpd\n";
const XINETD: &str = "defaults\n{\nno_access = 10.0.{1,2} fd00::/64\numask = 022\n}\nservice ssh\n{\n\
                      socket_type = stream\nwait = no\nserver = /sshd\nenv += A=b\nrlimit_as = 8M\n}\n";
const ZERO: &str = "a = \"1\" # c\n/config/http/port = \"8${a}\"\n/config/b += [{\"c\": \"\\\"#\"}]\n\
                    @include \"${gone}\" {}\n/config/idleTimeout = 5\n";
const RULES: &str = "sshd, .d: 10. [::1]/64 EXCEPT 10.1.0.0/255.255.0.0: allow\nALL: ALL: deny\n";

/// `sample` with a few stretches replaced.
fn damaged(sample: &'static str) -> impl Strategy<Value = String> {
    let edit = (
        0..sample.len(),
        0..6usize,
        r#"[-+=#:./{}\[\]"$\\ \n09é]{0,3}|\PC"#,
    );
    prop::collection::vec(edit, 0..4).prop_map(move |edits| {
        let mut text: Vec<char> = sample.chars().collect();
        for (at, length, new) in edits {
            let range = at.min(text.len())..(at + length).min(text.len());
            text.splice(range, new.chars());
        }
        text.into_iter().collect()
    })
}

/// With all that means something to TOML, a shell or a terminal.
fn words() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec(r#"(["'\\\[\]=$~\x01\x1b\x7f]|[^\s\x00]){1,8}"#, 1..4)
}

fn is_toml_or_names_a_file(etc: &Etc, name: &str, files: &[&str]) {
    match etc.import(name) {
        Ok(imported) => assert!(imported.values("listen").iter().all(Option::is_some)),
        Err(error) => assert!(
            files
                .iter()
                .any(|file| error.starts_with(&format!("{file}:"))),
            "{error}"
        ),
    }
}

#[test]
fn the_samples_are_good_before_the_damage() {
    for (name, text) in [("i", INETD), ("x", XINETD), ("z.config", ZERO)] {
        Etc::new()
            .with("hosts.allow", RULES)
            .with(name, text)
            .good(name);
    }
}

proptest! {
    #[test]
    fn a_damaged_inetd_conf_gives_toml_or_a_place(text in damaged(INETD)) {
        is_toml_or_names_a_file(&Etc::new().with("i", &text), "i", &["i"]);
    }

    #[test]
    fn a_damaged_xinetd_file_gives_toml_or_a_place(text in damaged(XINETD)) {
        is_toml_or_names_a_file(&Etc::new().with("x", &text), "x", &["x"]);
    }

    #[test]
    fn a_damaged_zero_config_gives_toml_or_a_place(text in damaged(ZERO)) {
        is_toml_or_names_a_file(&Etc::new().with("z.config", &text), "z.config", &["z.config"]);
    }

    #[test]
    fn damaged_rules_give_toml_or_a_place(text in damaged(RULES)) {
        let etc = Etc::new().with("hosts.allow", &text).with("x", &service("ssh", ""));
        is_toml_or_names_a_file(&etc, "x", &["x", "hosts.allow"]);
    }

    #[test]
    fn arguments_and_variables_stay_text(words in words()) {
        let (line, value) = (words.join(" "), &words[0]);
        let etc = Etc::new()
            .with("i", &format!("ssh stream tcp nowait root /usr/sbin/sshd sshd {line}"))
            .with("x", &service("ssh", &format!("server_args = {line}\nenv = A={value}")));
        let argv = Value::from([vec!["/usr/sbin/sshd".to_owned()], words.clone()].concat());
        for name in ["i", "x"] {
            prop_assert_eq!(etc.good(name).values("command"), [Some(argv.clone())]);
        }
        let env = etc.good("x").values("env").remove(0).unwrap();
        prop_assert_eq!(env["A"].as_str(), Some(value.as_str()));
    }

    #[test]
    fn any_id_gives_each_service_a_name_of_its_own(words in words()) {
        let one = |port| service("ssh", &format!("port = {port}\nid = x{}", words[0]));
        let apps = Etc::new().with("x", &(one(1) + &one(2))).good("x");
        prop_assert_eq!(apps.values("listen").len(), 2);
    }

    #[test]
    fn every_format_listens_where_it_is_told(
        ip: Ipv4Addr, port in 1..=u16::MAX, gap in "[ \t]{1,3}", end in "\r|\r?\n",
    ) {
        let spaced = |text: String| format!("# mine\n{text}").replace(' ', &gap).replace('\n', &end);
        let etc = Etc::new()
            .with("i", &spaced(format!("{ip}:{port} stream tcp nowait root /a a\n")))
            .with("x", &spaced(service("ssh", &format!("port = {port}\nbind = {ip}"))))
            .with("z.config", &spaced(format!("/config/http/port = {port}\n/config/http/ipAddress = \"{ip}\"")));
        for name in ["i", "x", "z.config"] {
            prop_assert_eq!(etc.good(name).all("listen"), format!("{ip}:{port}"));
        }
    }
}
