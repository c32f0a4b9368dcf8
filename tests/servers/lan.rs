//! A site whose zso runs on one machine of two, with clients on the other.

use crate::rig::{Machine, Network, Outcome, Running};
use crate::site::Site;

pub const SERVER: &str = Network::SERVER;
pub const CLIENT: &str = Network::CLIENT;

pub struct Lan {
    pub network: Network,
    pub site: Site,
    pub port: u16,
}

impl Lan {
    pub fn of(site: Site) -> Lan {
        let (network, port) = (Network::of(&site.project), site.web.port());
        Lan {
            network,
            site,
            port,
        }
    }

    #[track_caller]
    pub fn start(&self, toml: &str) {
        self.site.project.configure(toml);
        self.run(&self.network.server, "zso start").succeeds();
    }

    /// The app `web`, open to the network.
    #[track_caller]
    pub fn serve(&self, command: &str, keys: &str) {
        let port = self.port;
        self.start(&format!(
            "[apps.web]\ncommand = {command:?}\nlisten = '0.0.0.0:{port}'\n{keys}"
        ));
    }

    #[track_caller]
    pub fn run(&self, machine: &Machine, line: &str) -> Outcome {
        self.site.project.spawn(&machine.as_user(line)).wait()
    }

    pub fn remote(&self, line: &str) -> Running {
        self.site.project.spawn(&self.network.client.as_user(line))
    }
}
