//! A real container engine, run by an ordinary user, as the command of an app.

use nix::sys::signal::Signal;

use crate::cookbook::with_key;
use crate::rig::{Peer, processes, wait_until};
use crate::site::Site;

/// The test server and its libraries. podman's own files stay in the project, and in the user
/// namespace of its own user, whatever /etc/subuid says.
const IMAGE: &str = r#"set -e
mkdir -p image/bin "$HOME/.config/containers"
mkdir -m 700 ../run
cp ../bin/test-server image/bin
cp --parents $(ldd ../bin/test-server | grep -o '/[^ ]*') image
printf '[storage]\ndriver = "vfs"\n' >"$HOME/.config/containers/storage.conf"
printf '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n' \
    >"$HOME/.config/containers/containers.conf"
printf '#!/bin/sh\nUSER=none XDG_RUNTIME_DIR=%s exec %s "$@"\n' \
    "$TEST_ROOT/run" "$(command -v podman)" >../bin/podman
chmod +x ../bin/podman
hash -r
tar -C image --owner=0 --group=0 -c . \
    | podman import --change 'ENTRYPOINT ["/bin/test-server"]' - localhost/box
# This ends the process that holds the namespace.
podman system migrate
"#;

/// A site that has the image localhost/box.
pub fn site_with_image() -> Site {
    let site = Site::needing(&["podman", "runc"]);
    site.project.write("image.sh", IMAGE);
    let site = site.built_by("sh image.sh");
    wait_until("podman to end", || site.project.processes().is_empty());
    site
}

#[test]
fn a_container_that_ignores_term_is_cleaned_up_and_wakes_again() {
    let site = site_with_image();
    let command =
        "'podman run --rm --name box --network=host --env PORT localhost/box --on-signal ignore'";
    let toml = with_key(&site.recipe("A podman container"), "command", command);
    site.start_with(&format!("{toml}stopTimeout = 0.5"));
    let is_served_directly = || {
        let client = site.web.send("/");
        let own = client.socket.local_addr().unwrap().as_socket().unwrap();
        assert_eq!(client.reply().served().facts().peer(), Peer::Address(own));
    };
    is_served_directly();
    site.project.zso("sleep box").succeeds();
    site.project.wait_for_log("box", &["sent SIGKILL"]);
    site.project.assert_only_the_supervisor_runs();
    is_served_directly();
    assert_eq!(site.project.app("box").starts, 2);

    processes::signal(site.project.supervisor(), Signal::SIGKILL);
    wait_until("zso to die", || {
        site.project.zso("status").status.code() == Some(3)
    });
    site.project.start();
    is_served_directly();
    site.project.stop();
}
