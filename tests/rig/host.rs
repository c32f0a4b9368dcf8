//! A zso with the app `web` and both admin ports, as a balancer sees it.

use std::io::{Read, Write};

use super::{Address, Project};

pub struct Host {
    pub project: Project,
    pub web: Address,
    pub admin: Address,
    pub agent: Address,
}

impl Host {
    #[track_caller]
    pub fn serve(command: &str, keys: &str, admin_keys: &str) -> Host {
        let project = Project::new();
        let host = Host {
            web: project.address(),
            admin: project.address(),
            agent: project.address(),
            project,
        };
        host.configure(command, keys, admin_keys);
        host.project.start();
        host
    }

    pub fn configure(&self, command: &str, keys: &str, admin_keys: &str) {
        let Host { admin, agent, .. } = self;
        let table = format!("[admin]\nlisten = \"{admin}\"\nagent = \"{agent}\"\n{admin_keys}");
        self.project
            .declare(command, &self.web, &format!("{keys}\n{table}"));
    }

    #[track_caller]
    pub fn ask_agent(&self, text: &str) -> String {
        self.agent.exchange(text)
    }

    /// The status and the body, such as "200 up".
    #[track_caller]
    pub fn health(&self, path: &str) -> String {
        let reply = self.admin.send(path).reply();
        format!("{} {}", reply.status, reply.body.trim_end())
    }

    /// The value of one series, which is given with its labels.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.admin.get("/metrics").body;
        let value = text.lines().find_map(|line| line.strip_prefix(series));
        value.expect(series).trim().parse().unwrap()
    }
}

impl Address {
    /// Sends `text`, and reads to the end of the connection.
    #[track_caller]
    pub fn exchange(&self, text: &str) -> String {
        let (mut socket, mut answer) = (self.connect().socket, String::new());
        socket.write_all(text.as_bytes()).expect("cannot send");
        socket.read_to_string(&mut answer).expect("cannot read");
        answer
    }
}
