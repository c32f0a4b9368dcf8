//! The stop signal reaches the thread that would get it if the server ran alone.

use crate::site::{DEBIAN_PYTHON, Site};

/// `before` runs before any thread is started, and the main thread then waits for `done`.
#[track_caller]
fn stops_cleanly(before: &str) {
    let site = Site::needing(&[DEBIAN_PYTHON]);
    let script = format!(
        "
import http.server, os, signal, threading
done = threading.Event()
def run(work): threading.Thread(target=work, daemon=True).start()
{before}
address = ('127.0.0.1', int(os.environ['PORT']))
run(http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever)
for _ in range(8): run(threading.Event().wait)
done.wait()
print('clean exit')
"
    );
    site.project.write("threads.py", script);
    site.start(&format!("{DEBIAN_PYTHON} threads.py"), "stopTimeout = 10");
    for _ in 0..10 {
        assert_eq!(site.web.send("/").reply().status, 200);
        site.project.zso("sleep web").succeeds();
    }
    let log = site.project.zso("logs web").succeeds().stdout;
    assert_eq!(log.matches("clean exit").count(), 10, "{log}");
}

/// CPython runs a handler only in its main thread, and only a signal wakes that.
#[test]
fn a_main_thread_that_waits_is_woken() {
    stops_cleanly("signal.signal(signal.SIGTERM, lambda *_: done.set())");
}

#[test]
fn a_signal_that_the_main_thread_blocks_goes_to_another() {
    stops_cleanly(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
run(lambda: (signal.sigwait([signal.SIGTERM]), done.set()))",
    );
}
