use super::{Etc, Imported};

fn file(text: &str) -> Etc {
    Etc::new().with("inetd.conf", text)
}

#[track_caller]
fn good(text: &str) -> Imported {
    file(text).good("inetd.conf")
}

#[test]
fn every_address_form_keeps_its_sockets_and_clients() {
    for (first, protocol, listen, allowed) in [
        ("www", "tcp", "[::]:80", "-"),
        ("80", "tcp4", "0.0.0.0:80", "-"),
        ("*:80", "TCP6", "[::]:80", "::/0"),
        ("80", "tcp46", "[::]:80", "-"),
        ("0.0.0.0:80", "tcp", "0.0.0.0:80", "-"),
        ("[::]:80", "tcp", "[::]:80", "::/0"),
        ("127.0.0.1,[::1]:80", "tcp", "127.0.0.1:80 [::1]:80", "-"),
        ("::1:http", "tcp6", "[::1]:80", "-"),
        ("gate:80", "tcp", "10.0.0.1:80 [fd00::1]:80", "-"),
        ("gate:80", "tcp4", "10.0.0.1:80", "-"),
        ("127.0.0.2:\n80", "tcp", "127.0.0.2:80", "-"),
        ("127.0.0.2:\n*:\n80", "tcp4", "0.0.0.0:80", "-"),
        ("/run/a.sock", "unix", "unix:/run/a.sock", "-"),
    ] {
        let app = good(&format!(
            "{first} stream {protocol} nowait root /bin/cat cat"
        ));
        assert_eq!(
            [app.all("listen"), app.all("allowFrom")],
            [listen, allowed],
            "{first} {protocol}"
        );
    }
}

#[test]
fn twins_become_one_app_unless_they_differ() {
    let line = |protocol, user| format!("ssh stream {protocol} nowait {user} /bin/sshd sshd -i\n");
    let app = good(&(line("tcp6", "root") + &line("tcp4", "root")));
    assert_eq!([app.all("listen"), app.all("allowFrom")], ["[::]:22", "-"]);
    let different = line("tcp4", "root") + &line("tcp6", "nobody");
    file(&different).fails("inetd.conf", "inetd.conf:2", "overlaps");
}

#[test]
fn a_service_that_waits_is_one_app_for_each_address() {
    let apps = good("10.0.0.1,10.0.0.2:tftp dgram udp wait root /sbin/tftpd tftpd");
    assert_eq!(apps.all("listen"), "udp:10.0.0.1:69 | udp:10.0.0.2:69");
    assert_eq!(apps.all("handoff"), "stdin | stdin");
}

#[test]
fn the_server_keeps_its_account_and_arguments() {
    let apps = good(
        "1 stream tcp nowait a.b /bin/a a -x\n\t-y\n\
         2 stream tcp nowait j.doe:staff /usr/sbin/tcpd /bin/b -z\n\
         \t3 stream tcp wait c /bin/c\n",
    );
    assert_eq!(apps.all("user"), "a | j.doe | c");
    assert_eq!(apps.all("group"), "b | staff | -");
    assert_eq!(apps.all("command"), "/bin/a -x -y | /bin/b -z | /bin/c");
    assert_eq!(apps.all("program"), "- | /usr/sbin/tcpd | -");
    assert_eq!(apps.all("handoff"), "connection | connection | stdin");
    apps.warns(&[]);
}

#[test]
fn whatever_is_lost_is_reported_with_its_line() {
    good(
        "#<off># www stream tcp nowait root /bin/a a\n\
         echo stream tcp nowait root internal\n\
         rusers/1-3 dgram rpc/udp wait root /bin/r r\n\
         ssh stream tcp,rcvbuf=64k nowait.400 root /bin/a a # secure\n\
         tftp dgram udp nowait root /bin/t t\n",
    )
    .warns(&[
        "inetd.conf:2: service \"echo\" is left out",
        "inetd.conf:3: service \"rusers/1-3\" is left out",
        "inetd.conf:4: the limit in \"nowait.400\" is dropped",
        "inetd.conf:4: \"rcvbuf=64k\" is dropped",
        "inetd.conf:4: \"#\" stays an argument",
        "inetd.conf:5: zso runs one server at a time",
    ]);
}

#[test]
fn a_bad_line_says_what_is_wrong() {
    for (line, cause) in [
        ("ssh stream tcp nowait root", "too few fields"),
        ("shh stream tcp nowait root /a", "no tcp service \"shh\""),
        ("0 stream tcp nowait root /a", "not a port"),
        ("ssh steam tcp nowait root /a", "not a socket type"),
        ("ssh stream udp nowait root /a", "not a protocol"),
        ("ssh stream tcp never root /a", "not wait or nowait"),
        ("ssh stream tcp wait root a", "not an absolute path"),
        ("gone:ssh stream tcp wait root /a", "cannot be resolved"),
        (":ssh stream tcp wait root /a", "neither"),
        ("10.0.0.1:ssh stream tcp6 wait root /a", "IP version"),
    ] {
        file(&format!("# one\n{line}")).fails("inetd.conf", "inetd.conf:2", cause);
    }
}
