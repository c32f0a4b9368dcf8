use super::Etc;

const FILE: &str = "shop/config/zero.config";

#[test]
fn the_app_keeps_its_ports() {
    for (text, listen) in [
        ("# nothing", "[::]:8080"),
        (
            "/config/http/port=81 # mine\n/config/http/port = 82",
            "[::]:81",
        ),
        (
            "/config/http/port = \"81\"\n/config/http/ipAddress = \"::1\"",
            "[::1]:81",
        ),
        ("/config/https/port = 443", "[::]:8080 [::]:443"),
        (
            "/config/http/port = -1\n/config/https/port = 443",
            "[::]:443",
        ),
        (
            "net = \"10.0\"\n/config/http/ipAddress = \"${net}.0.1\"",
            "10.0.0.1:8080",
        ),
        (
            "@include \"local.config\" { \"at\": \"gate\" }",
            "10.0.0.1:8080",
        ),
    ] {
        let etc = Etc::new().with(FILE, text);
        let etc = etc.with(
            "shop/config/local.config",
            "/config/http/ipAddress = \"${at}\"",
        );
        assert_eq!(etc.good(FILE).all("listen"), listen, "{text}");
    }
}

#[test]
fn limits_are_taken_and_the_rest_is_reported() {
    let text = r##"
        /config/handlers += [{
            "events": "GET",  # only
            "handler": "a#b"
        }]
        /config/db#user = "me"
        @include "${/config/dependencies/zero.core}/config/security/rule.config" {}
        /config/idleTimeout = 60
        /config/maxRequests = 100"##;
    let etc = Etc::new().with(FILE, text);
    let app = etc.good(FILE);
    assert!(app.toml.starts_with("[apps.shop]\n"));
    assert_eq!(app.all("dir"), etc.path("shop").to_str().unwrap());
    assert_eq!(
        [app.all("idleTimeout"), app.all("maxRequests")],
        ["60", "100"]
    );
    app.warns(&[
        &format!("{FILE}:2: "),
        &format!("{FILE}:6: "),
        &format!("{FILE}:7: "),
    ]);
}

#[test]
fn an_unclear_address_is_never_widened() {
    let deep = format!("a = {}", "[".repeat(100_000));
    for (line, cause) in [
        ("/config/http/ipAddress = 10.0.0.1", "not JSON"),
        ("/config/http/ipAddress = \"${gone}\"", "not set above"),
        (
            "/config/http/ipAddress = [\"10.0.0.1\"]",
            "not a number or text",
        ),
        (
            "/config/http = { \"ipAddress\": \"10.0.0.1\" }",
            "keys of their own",
        ),
        ("/config/http/port = 70000", "not a port"),
        ("@include \"zero.config\"", "includes itself"),
        (&deep, "nested"),
    ] {
        let etc = Etc::new().with(FILE, &format!("\n{line}"));
        etc.fails(FILE, &format!("{FILE}:2"), cause);
    }
}
