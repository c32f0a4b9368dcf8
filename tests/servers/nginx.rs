//! nginx with a configuration of the test's choice.

use crate::rig::Project;

pub const NGINX: &str = "nginx -p . -e stderr -c nginx.conf -g 'daemon off;'";

/// Writes nginx.conf with `blocks` in place of the one server of `apps/nginx.conf`.
pub fn configure(project: &Project, blocks: &str) {
    let (head, _) = (include_str!("apps/nginx.conf").split_once("server {")).unwrap();
    project.write("nginx.conf", format!("{head}{blocks}\n}}\n"));
}
