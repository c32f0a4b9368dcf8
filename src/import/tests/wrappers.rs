use super::{Etc, service};

fn rules(allow: &str, deny: &str) -> Etc {
    (Etc::new().with("hosts.allow", allow))
        .with("hosts.deny", deny)
        .with("x", &service("ssh", ""))
}

#[test]
fn the_first_rule_that_matches_decides() {
    for (allow, deny, allowed) in [
        ("sshd: .example.com", "", "-"),
        ("", "ftpd: PARANOID", "-"),
        ("", "ALL EXCEPT sshd: ALL", "-"),
        (
            "SSHD, ftpd: 10.1. \\\n [fd00::]/8",
            "ALL: ALL",
            "10.1.0.0/16 fd00::/8",
        ),
        (
            "ALL: 10.0.0.0/255.0.0.0 EXCEPT 10.0.0.0/9",
            "sshd: ALL",
            "10.128.0.0/9",
        ),
        (
            "sshd: 10.0.0.0/9: DENY\nsshd: 10.\nALL: ALL: deny",
            "",
            "10.128.0.0/9",
        ),
        ("", "sshd: 128.0.0.0/1: spawn /bin/log", "0.0.0.0/1 ::/0"),
    ] {
        assert_eq!(
            rules(allow, deny).good("x").all("allowFrom"),
            allowed,
            "{allow} {deny}"
        );
    }
}

#[test]
fn a_rule_that_needs_more_than_the_address_fails_with_its_line() {
    rules("", "#\nALL: PARANOID").fails("x", "hosts.deny:2", "\"paranoid\" restricts \"sshd\"");
    rules("sshd: LOCAL", "ALL: ALL").fails("x", "hosts.allow:1", "\"local\"");
    rules("sshd: ALL: aclexec /bin/ask", "").fails("x", "hosts.allow:1", "aclexec");
    rules("", "sshd@10.0.0.1: ALL").fails("x", "hosts.deny:1", "sshd@");
}

#[test]
fn rules_bind_only_the_services_that_they_bound() {
    let etc = rules("sshd: 10.", "ALL: ALL")
        .with("exempt", &service("ssh", "flags = NOLIBWRAP"))
        .with("renamed", &service("www", "libwrap = sshd"))
        .with("inetd.conf", "ssh stream tcp nowait root /sbin/sshd sshd\nwww stream tcp nowait root /sbin/tcpd wwwd");
    assert_eq!(etc.good("exempt").all("allowFrom"), "-");
    assert_eq!(etc.good("renamed").all("allowFrom"), "10.0.0.0/8");
    assert_eq!(etc.good("inetd.conf").all("allowFrom"), "- | -");
    let etc = etc.with("default/openbsd-inetd", "OPTIONS=\"-l\"");
    assert_eq!(etc.good("inetd.conf").all("allowFrom"), "10.0.0.0/8 | -");
}
