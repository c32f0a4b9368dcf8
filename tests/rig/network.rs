//! Two machines on one link: network namespaces that a veth pair joins. They belong to a user
//! namespace of the test's own, so they need no privilege and leave the host's network alone.

use super::{Project, Running};

/// Drop it before its project, which would find the processes that hold the namespaces.
pub struct Network {
    pub server: Machine,
    pub client: Machine,
}

impl Network {
    pub const SERVER: &str = "192.0.2.1";
    pub const CLIENT: &str = "192.0.2.2";

    #[track_caller]
    pub fn of(project: &Project) -> Network {
        let server = Machine::boot(project, "unshare --map-root-user --net");
        let client = Machine::boot(project, &server.as_root("unshare --net"));
        let far_end = client.holder.pid();
        let link = format!("ip link add name eth0 type veth peer name eth0 netns {far_end}");
        project.shell(&server.as_root(&link)).succeeds();
        for (machine, ip) in [(&server, Network::SERVER), (&client, Network::CLIENT)] {
            let script = format!(
                "sh -ec 'ip address add {ip}/24 dev eth0; ip link set eth0 up; ip link set lo up'"
            );
            project.shell(&machine.as_root(&script)).succeeds();
        }
        Network { server, client }
    }
}

pub struct Machine {
    holder: Running,
    uid: u32,
}

impl Machine {
    #[track_caller]
    fn boot(project: &Project, unshare: &str) -> Machine {
        let holder = project.spawn(&format!("{unshare} sh -c 'echo booted; exec sleep 1h'"));
        holder.wait_for_output("booted");
        let uid = project.uid();
        Machine { holder, uid }
    }

    /// A command line that runs `line` on this machine, with the right to change its network.
    pub fn as_root(&self, line: &str) -> String {
        let target = self.holder.pid();
        format!("nsenter --target {target} --user --net --preserve-credentials {line}")
    }

    /// A command line that runs `line` on this machine, as the project's user with no privilege.
    pub fn as_user(&self, line: &str) -> String {
        let uid = self.uid;
        self.as_root(&format!(
            "unshare --map-user={uid} --map-group={uid} {line}"
        ))
    }

    /// From now on the machine hears nothing, and so answers nothing, not even by a reset.
    #[track_caller]
    pub fn drop_incoming_packets(&self, project: &Project) {
        let rules = "add table ip test; \
                     add chain ip test input { type filter hook input priority 0; policy drop; }";
        let nft = self.as_root(&format!("nft '{rules}'"));
        project.shell(&nft).succeeds();
    }
}
