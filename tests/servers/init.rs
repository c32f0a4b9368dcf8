//! What `zso init` writes serves a real server with no edit.

use std::fs;

use crate::site::Site;

#[track_caller]
fn serves_after_init(site: &Site, origin: &str) {
    let Site { project, web } = site;
    let init = project.zso(&format!("init --listen {web}"));
    init.succeeds().says(&[origin]);
    project.start();
    assert!(web.get("/").served().body.ends_with("hello\n"));
    web.assert_not_widened();
    project.stop();
}

/// puma binds 9292 whatever `PORT` says.
#[test]
fn puma() {
    serves_after_init(&Site::needing(&["puma"]), "config.ru");
}

#[test]
fn npm() {
    let site = Site::needing(&["npm"]);
    fs::remove_file(site.project.dir().join("config.ru")).unwrap();
    serves_after_init(&site, "package.json");
}

#[test]
fn a_procfile_with_gunicorn() {
    let site = Site::needing(&["gunicorn"]);
    site.project.write("Procfile", "web: gunicorn app:wsgi\n");
    serves_after_init(&site, "Procfile");
}
