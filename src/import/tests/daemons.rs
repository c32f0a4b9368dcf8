use super::{Daemon, Etc, service};

#[test]
fn the_daemon_is_known_only_from_an_installed_package() {
    const INSTALLED: &str = "install ok installed";
    #[rustfmt::skip]
    let packages = [
        ("openbsd-inetd", INSTALLED, "0.20221205-2~deb12u1", Daemon::DualStackInetd),
        ("openbsd-inetd", INSTALLED, "0.20160825-5", Daemon::Other),
        ("openbsd-inetd", "deinstall ok config-files", "0.20221205-3", Daemon::Other),
        ("inetutils-inetd", INSTALLED, "2:2.4-2+deb12u3", Daemon::GnuInetd),
        ("xinetd", "hold ok installed", "1:2.3.15.4-3", Daemon::DualStackXinetd),
        ("xinetd", INSTALLED, "1:2.3.15-7", Daemon::Other),
        ("rlinetd", INSTALLED, "0.9.3-1", Daemon::Other),
    ];
    for (name, status, version, daemon) in packages {
        let list = format!(
            "Package: bash\nStatus: {INSTALLED}\nVersion: 5.2\n\n\
             Package: {name}\nStatus: {status}\nVersion: {version}\n"
        );
        let root = (Etc::new().with("etc/hosts", "")).with("var/lib/dpkg/status", &list);
        assert_eq!(Daemon::beside(&root.path("etc")), daemon, "{list}");
    }
}

#[test]
fn a_line_with_no_ip_version_gets_ipv6_only_where_it_had_it() {
    for (daemon, start, listen, allowed, warnings) in [
        (Daemon::Other, "80 stream tcp", "0.0.0.0:80", "-", 1),
        (Daemon::Other, "80 dgram udp", "udp:0.0.0.0:80", "-", 1),
        (Daemon::Other, "gate:80 stream tcp", "10.0.0.1:80", "-", 1),
        (
            Daemon::Other,
            "10.0.0.1:80 stream tcp",
            "10.0.0.1:80",
            "-",
            0,
        ),
        (Daemon::Other, "[::1]:80 stream tcp", "[::1]:80", "-", 0),
        (Daemon::Other, "80 stream tcp46", "[::]:80", "-", 0),
        (Daemon::Other, "80 stream tcp6", "[::]:80", "::/0", 0),
        (
            Daemon::DualStackXinetd,
            "80 stream tcp",
            "0.0.0.0:80",
            "-",
            1,
        ),
        (Daemon::GnuInetd, "80 stream tcp", "0.0.0.0:80", "-", 0),
        (Daemon::GnuInetd, "80 stream tcp6", "[::]:80", "-", 0),
        (Daemon::GnuInetd, "80 stream tcp6only", "[::]:80", "::/0", 0),
    ] {
        let etc = Etc::new().with("i", &format!("{start} wait root /bin/cat cat"));
        let app = etc.import_for(daemon, "i").unwrap();
        let found = (app.all("listen"), app.all("allowFrom"), app.warnings.len());
        let expected = (listen.into(), allowed.into(), warnings);
        assert_eq!(found, expected, "{daemon:?} {start}");
    }
}

#[test]
fn an_unknown_xinetd_gets_ipv4_and_one_warning() {
    let text = service("http", "") + &service("rsync", "") + &service("ssh", "flags = IPv6");
    let apps = Etc::new().with("x", &text).import_for(Daemon::Other, "x");
    let apps = apps.unwrap();
    assert_eq!(apps.all("listen"), "0.0.0.0:80 | 0.0.0.0:873 | [::]:22");
    apps.warns(&["x:1: this and any other service with no IP version listens on IPv4 only"]);
}

#[test]
fn names_that_inetd_looked_up_are_reported_as_lost() {
    let etc = (Etc::new().with("i", "80 stream tcp nowait root /bin/cat cat"))
        .with("default/inetutils-inetd", "INETD_OPTS=\"--resolve\"");
    let app = etc.import_for(Daemon::GnuInetd, "i").unwrap();
    app.warns(&["default/inetutils-inetd:1: --resolve is dropped"]);
}
