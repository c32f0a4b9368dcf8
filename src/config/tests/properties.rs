//! What holds of addresses, `allowFrom`, command lines and `envFile`, whatever their text.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process;

use ipnet::IpNet;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::config::model::shell::{LineType, classify};
use crate::config::parse::listen::address;
use crate::config::{Address, CommandLine, read_env_file};

/// Text made of a grammar's own pieces, which gets further than random characters do.
fn soup(pieces: &'static str, most: usize) -> impl Strategy<Value = String> {
    vec(select(Vec::from_iter(pieces.split('¦'))), 0..most).prop_map(|pieces| pieces.concat())
}

const ADDRESS: &str =
    "tcp:¦UDP:¦unix:¦//¦/¦.¦:¦::¦[¦]¦%¦*¦@¦ ¦0¦80¦65536¦-¦localhost¦10.0.0.1¦ffff¦é";
const SHELL: &str = "a¦b¦1¦é¦ ¦ ¦\t¦\n¦'¦''¦\"¦\"\"¦\\¦\\\n¦#¦=¦~¦$¦`¦(¦)¦{¦}¦[¦*¦;¦&¦|¦<¦>¦!¦%";
const ENV: &str = "A¦A=¦B=¦export ¦=¦ ¦\n¦\r¦'¦\"¦\\¦#¦;¦$¦${¦${A}¦:-¦}¦é¦\u{a0}¦secret";

fn read_env(text: &str) -> Result<Vec<(String, String)>, Error> {
    read_env_file(&TestDir::new().write(".env", text, 0o600), None)
}

proptest! {
    #[test]
    fn an_address_reads_back_as_it_is_shown(ip: IpAddr, port: u16, is_udp: bool) {
        let inet = SocketAddr::new(ip.to_canonical(), port);
        let shown = if is_udp { Address::Udp(inet) } else { Address::Tcp(inet) };
        prop_assert_eq!(address(&shown.to_string()).ok(), Some(shown));
    }

    #[test]
    fn an_address_is_beyond_loopback_only_if_its_text_says_so(
        text in prop_oneof![soup(ADDRESS, 5), "\\PC*"],
    ) {
        if let Ok(Address::Tcp(inet) | Address::Udp(inet)) = address(&text) {
            let is_named = text.contains(['*', '[']) || text.contains(&inet.ip().to_string());
            prop_assert!(inet.ip() == Ipv4Addr::LOCALHOST || is_named, "{inet}");
        }
    }

    #[test]
    fn allow_from_lets_in_exactly_those_that_it_lists(
        ranges in vec((any::<u8>(), 24..=32_u8, any::<bool>()), 1..12),
        separator in select(&["', '", ", ", " "][..]),
    ) {
        let ip = |last| Ipv4Addr::new(10, 0, 0, last);
        let words = Vec::from_iter(ranges.iter().map(|&(last, length, is_mapped)| match is_mapped {
            true => format!("{}/{}", ip(last).to_ipv6_mapped(), 96 + length),
            false => format!("{}/{length}", ip(last)),
        }));
        let file = format!("[apps.a]\ncommand = 'a'\nlisten = 0\nallowFrom = ['{}']", words.join(separator));
        let settings = TestDir::new().load(file).unwrap().apps.remove(0).settings;
        for client in (0..=255).map(ip).chain([Ipv4Addr::new(10, 0, 1, 0)]).map(IpAddr::from) {
            let has = |&(last, length, _): &_| IpNet::new_assert(ip(last).into(), length).contains(&client);
            prop_assert_eq!(settings.allows(client), ranges.iter().any(has), "{}", client);
        }
    }

    #[test]
    fn no_mistake_in_allow_from_lets_everyone_in(text in soup(ADDRESS, 6)) {
        let file = format!("[apps.a]\ncommand = 'a'\nlisten = 0\nallowFrom = '{text}'");
        if let Ok(config) = TestDir::new().load(file) {
            prop_assert!(!config.apps[0].settings.allows([192, 0, 2, 1].into()) || text.contains("/0"));
        }
    }

    #[test]
    fn a_line_that_needs_no_shell_has_the_words_that_the_shell_finds(arguments in soup(SHELL, 6)) {
        let line = format!("printf '<%s>' first {arguments}");
        if let LineType::Plain(words) = classify(&line) {
            let shell = process::Command::new("/bin/sh").args(["-c", &line]).output().unwrap();
            let ours: String = words[2..].iter().map(|word| format!("<{word}>")).collect();
            prop_assert_eq!(ours, String::from_utf8_lossy(&shell.stdout));
        }
    }

    #[test]
    fn quoted_words_come_back_as_they_were(words in vec(prop_oneof![soup(SHELL, 6), "\\PC*"], 0..5)) {
        let quoted = words.iter().map(|word| format!(" '{}'", word.replace('\'', "'\\''")));
        let line = format!("server{}", String::from_iter(quoted));
        prop_assert_eq!(&CommandLine::Line(line.into()).argv()[1..], &words[..]);
    }

    #[test]
    fn a_line_reaches_the_shell_as_typed_but_for_exec(line in soup(SHELL, 12)) {
        let command = CommandLine::Line(line.as_str().into());
        if command.uses_shell() {
            prop_assert_eq!(command.argv()[2].replacen("exec ", "", 1), line);
        }
    }

    #[test]
    fn any_values_can_be_written_in_an_env_file(
        variables in btree_map("[A-Z_][A-Z_0-9]{0,5}", prop_oneof![soup(ENV, 8), "\\PC*"], 0..5),
        export in select(&["", "export "][..]),
    ) {
        let escape = |c| match c {
            '"' | '\\' | '$' => format!("\\{c}"),
            '\r' => "\\r".to_owned(),
            c => c.to_string(),
        };
        let lines = variables.iter().map(|(name, value)| {
            format!("{export}{name}=\"{}\" # a comment\n", String::from_iter(value.chars().map(escape)))
        });
        let read = read_env(&String::from_iter(lines)).unwrap();
        prop_assert_eq!(BTreeMap::from_iter(read), variables);
    }

    #[test]
    fn any_env_file_gives_usable_names_or_a_line_number_and_no_value(text in soup(ENV, 14)) {
        match read_env(&text) {
            Ok(variables) => for (name, _) in variables {
                prop_assert!(!name.is_empty() && !name.contains(['=', ' ', '\n']), "{name:?}");
            },
            Err(error) => {
                let message = error.to_string();
                prop_assert!(message.contains(".env:") && !message.contains("secret"), "{message}");
            }
        }
    }
}
