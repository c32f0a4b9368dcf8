//! Real servers that do more than bind a socket of the listener's kind.

use crate::rig::Address;
use crate::site::{DEBIAN_PYTHON, Site};

#[track_caller]
fn wakes_twice(site: &Site, ask: impl Fn(&Address)) {
    for _ in 0..2 {
        (0..10).for_each(|_| ask(&site.web));
        assert_eq!(site.project.app("web").last_error, None);
        site.project.zso("sleep web").succeeds();
    }
}

fn says_hello(web: &Address) {
    let reply = web.get("/");
    assert!(reply.body.ends_with("hello\n"), "{reply:?}");
}

/// It speaks its own protocol on descriptor 3, and binds only an address that it has not got there.
#[test]
fn uwsgi_speaks_http_where_it_was_told_to() {
    for (listen, host) in [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", ""),
        ("0.0.0.0", ""),
    ] {
        let site = Site::needing(&["uwsgi"]);
        let command = format!(
            "uwsgi --plugin python3 --master --processes 2 --die-on-term \
             --http-socket {host}:$PORT --module app:wsgi"
        );
        let keys = "allowFrom = 'localhost'";
        site.project.declare(&command, &site.web.on(listen), keys);
        site.project.start();
        wakes_twice(&site, says_hello);
    }
}

#[test]
fn serve_finds_its_port_free() {
    let site = Site::needing(&["serve"]);
    site.start("serve -s .", "env.NO_UPDATE_CHECK = '1'");
    wakes_twice(&site, says_hello);
}

#[test]
fn a_go_udp_server_answers_its_first_datagram_and_can_broadcast() {
    let site = Site::needing(&["go"]).built_by("go build -o datagrams datagrams.go");
    let Site { project, web } = &site;
    project.configure(format!(
        "[apps.web]\ncommand = './datagrams'\nlisten = 'udp:{web}'"
    ));
    project.start();
    wakes_twice(&site, |web| {
        let strangers = [web.on("127.0.0.2").udp(), web.on("::1").udp_from("::1")];
        strangers.iter().for_each(|it| it.send("psst"));
        web.udp().ask("hello");
        strangers.into_iter().for_each(|it| it.assert_unanswered());
    });
}

#[test]
fn a_dual_stack_python_udp_server_can_reply_on_an_ipv4_address() {
    let Site { project, web } = &Site::needing(&[DEBIAN_PYTHON]);
    let script = "import os, socket
own = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
own.bind(('::', int(os.environ['PORT'])))
print('bound')
while True:
    text, peer = own.recvfrom(99)
    own.sendto(b'0 ' + text, peer)";
    project.write("dual.py", script);
    project.configure(format!(
        "[apps.web]\ncommand = '{DEBIAN_PYTHON} dual.py'\nlisten = 'udp:{web}'"
    ));
    project.start();
    web.udp().send("wake up");
    project.wait_for_log("web", &["| bound"]);
    for _ in 0..2 {
        web.udp().ask("hello");
        project.zso("sleep web").succeeds();
    }
}

#[test]
fn an_ipv4_python_server_on_an_ipv6_address_is_told_the_fix() {
    let Site { project, web } = &Site::needing(&["python3"]);
    let command = "python3 -m http.server --bind 0.0.0.0 $PORT";
    project.declare(command, &web.on("::1"), "");
    project.start();
    let fix = format!("listen = \"{web}\"");
    project.zso("wake web").exits(1).complains(&[&fix]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_server_is_adopted_by_either_kind_of_system_call() {
    for kind in ["SOCKETCALL", "DIRECT"] {
        let build = format!("gcc -m32 -O1 -nostdlib -static -fno-pie -D{kind} -o server i386.c");
        let site = Site::needing(&["gcc"]).built_by(&build);
        site.start("./server", "");
        wakes_twice(&site, |web| {
            says_hello(web);
            web.assert_not_widened();
        });
    }
}

#[test]
fn an_epoll_that_had_descriptor_3_hears_of_clients_only_where_the_app_has_bound() {
    let site = Site::needing(&[DEBIAN_PYTHON]);
    let script = "import os, select, socket
epoll = select.epoll()
epoll.register(3, select.EPOLLIN)
own = socket.create_server(('', int(os.environ['PORT'])))
epoll.register(own, select.EPOLLIN)
while True:
    assert epoll.poll() == [(own.fileno(), select.EPOLLIN)]
    epoll.modify(3, select.EPOLLIN)
    with own.accept()[0] as client:
        client.recv(999)
        client.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\nhello\\n')";
    site.project.write("both.py", script);
    site.start(&format!("{DEBIAN_PYTHON} both.py"), "");
    wakes_twice(&site, says_hello);
}
