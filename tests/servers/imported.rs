//! Servers moved from inetd by `zso import`. Each line is the one that the server's own
//! documentation gives, moved to loopback, a free port, the test's user and its folder.

use nix::unistd::{Uid, User};

use crate::rig::Project;
use crate::site::Site;

/// `line` lacks the service's name. `keys` are added to the app, which is named in the result.
#[track_caller]
fn import(site: &Site, line: &str, keys: &str) -> String {
    let (project, port) = (&site.project, site.web.port());
    let [line, keys] = [line, keys].map(|text| {
        text.replace("@USER@", &user(project))
            .replace("@DIR@", project.dir().to_str().unwrap())
    });
    project.write("inetd.conf", format!("127.0.0.1:{port} {line}\n"));
    let imported = project.zso("import --etc . inetd.conf").succeeds();
    assert_eq!(imported.stderr, "");
    project.configure(imported.stdout + &keys);
    project.start();
    project.apps().remove(0).name
}

/// If the tests run as root, so does this site's zso.
fn keeping_privileges(programs: &[&str]) -> Site {
    let mut site = Site::needing(programs);
    site.project = Project::keeping_privileges();
    site.web = site.project.address();
    site
}

fn user(project: &Project) -> String {
    let user = User::from_uid(Uid::from_raw(project.uid())).unwrap();
    user.expect("the tests' user has no name").name
}

/// Makes pub/data, which no buffer on the way can hold whole.
fn publish(project: &Project) {
    project
        .shell("umask 022 && mkdir pub && head -c 3000000 /dev/urandom > pub/data")
        .succeeds();
}

/// Runs `client` twice, and the app sleeps after each. It must fetch pub/data as `copy`.
#[track_caller]
fn fetches(site: &Site, app: &str, client: &str) {
    let client = client.replace("@PORT@", &site.web.port().to_string());
    for _ in 0..2 {
        let script = format!("{client} && cmp pub/data copy && rm copy");
        site.project.shell(&script).succeeds();
        site.project.wait_for_state(app, "asleep");
    }
    assert_eq!(site.project.app(app).last_error, None);
    site.project.stop();
}

/// From rsyncd.conf(5).
#[test]
fn rsync_serves_a_module() {
    let site = Site::needing(&["rsync"]);
    publish(&site.project);
    let path = site.project.dir().join("pub");
    let module = format!(
        "reverse lookup = no\n[pub]\npath = {}\nuse chroot = no\n",
        path.display()
    );
    site.project.write("rsyncd.conf", module);
    let line = "stream tcp nowait @USER@ /usr/bin/rsync rsyncd --daemon --config=@DIR@/rsyncd.conf";
    let app = import(&site, line, "");
    fetches(&site, &app, "rsync rsync://127.0.0.1:@PORT@/pub/data copy");
}

/// From git-daemon(1), with its line breaks.
#[test]
fn git_daemon_serves_a_clone() {
    let site = Site::needing(&["git"]);
    publish(&site.project);
    let commit = "git -c user.name=test -c user.email=test@localhost commit -m data";
    site.project
        .shell(&format!("cd pub && git init && git add data && {commit}"))
        .succeeds();
    let line = "stream tcp nowait @USER@  /usr/bin/git\n\
                \tgit daemon --inetd --verbose --export-all\n\
                \t@DIR@/pub/.git";
    let app = import(&site, line, "");
    let client =
        "git clone git://127.0.0.1:@PORT@$PWD/pub/.git clone && mv clone/data copy && rm -rf clone";
    fetches(&site, &app, client);
}

/// With the -i of sshd(8). SFTP needs no login shell, which the test's user may lack.
#[test]
fn sshd_serves_a_login() {
    let site = keeping_privileges(&["sshd", "sftp"]);
    // As root sshd needs a folder in /run, and it takes the account of nobody for locked.
    let account = match Uid::effective().is_root() {
        true => "daemon".to_owned(),
        false => user(&site.project),
    };
    publish(&site.project);
    let keys = "for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done; \
                echo \"server $(cat host.pub)\" > known_hosts";
    site.project
        .shell(&format!("{keys} && chown {account} host client.pub"))
        .succeeds();
    let dir = site.project.dir().display().to_string();
    let settings = format!(
        "HostKey {dir}/host\nAuthorizedKeysFile {dir}/client.pub\nStrictModes no\n\
         AuthenticationMethods publickey\nSubsystem sftp internal-sftp\n"
    );
    site.project.write("sshd_config", settings);
    let line = format!("stream tcp nowait {account} /usr/sbin/sshd sshd -i -f @DIR@/sshd_config");
    let app = import(&site, &line, "");
    let client = format!(
        "sftp -F none -P @PORT@ -i client -o BatchMode=yes -o HostKeyAlias=server \
                  -o UserKnownHostsFile=known_hosts {account}@127.0.0.1:$PWD/pub/data copy"
    );
    fetches(&site, &app, &client);
}

/// From README.security of tftpd-hpa. Also returns the app, and the client's command but for the
/// file to write.
fn tftpd() -> (Site, String, String) {
    let mut site = keeping_privileges(&["in.tftpd", "tftp"]);
    let (options, keys, file) = if Uid::effective().is_root() {
        ("-s", "", "data")
    } else {
        // Only root may chroot or set groups, and tftpd gives up if it cannot do the latter.
        let stand_in = "int initgroups(const char *user, unsigned group) { return 0; }";
        site.project.write("groups.c", stand_in);
        site = site.built_by("cc -shared -fPIC -o groups.so groups.c");
        (
            "-u @USER@",
            "env.LD_PRELOAD = '@DIR@/groups.so'",
            "$PWD/pub/data",
        )
    };
    publish(&site.project);
    let line =
        format!("dgram udp wait @USER@ /usr/sbin/in.tftpd in.tftpd {options} @DIR@/pub -r blksize");
    let app = import(&site, &line, &format!("idleTimeout = 1\n{keys}\n"));
    (
        site,
        app,
        format!("tftp -m binary 127.0.0.1 @PORT@ -c get {file}"),
    )
}

#[test]
fn tftpd_serves_a_file() {
    let (site, app, get) = tftpd();
    fetches(&site, &app, &format!("{get} copy"));
}

/// The transfer runs on a socket of the server's own, so nothing arrives on zso's meanwhile.
#[test]
fn a_tftp_transfer_outlasts_the_idle_timeout() {
    let (site, app, get) = tftpd();
    site.project.shell("mkfifo slow").succeeds();
    let reader = "for part in $(seq 10); do head -c 300000; sleep 0.4; done < slow > copy";
    fetches(&site, &app, &format!("{{ {get} slow & {reader}; wait; }}"));
}
