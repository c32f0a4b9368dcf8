//! Stands in for an older or stricter kernel, with a seccomp filter that fails one system call.

use std::thread;

use nix::errno::Errno;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::{Outcome, Project, Running, processes};

impl Project {
    /// Runs `line`, which starts zso in the background, where `call` fails with `errno`: always,
    /// or if its second argument has `flag`.
    #[track_caller]
    pub fn start_refusing(&self, line: &str, call: libc::c_long, flag: Option<u64>, errno: Errno) {
        self.run_refusing(line, call, flag, errno).succeeds();
        assert!(processes::read(self.supervisor(), "status").contains("Seccomp:\t2"));
    }

    /// The same for any command line.
    #[track_caller]
    pub fn run_refusing(
        &self,
        line: &str,
        call: libc::c_long,
        flag: Option<u64>,
        errno: Errno,
    ) -> Outcome {
        let rule = |flag| {
            let has_flag = SeccompCondition::new(
                1,
                SeccompCmpArgLen::Dword,
                SeccompCmpOp::MaskedEq(flag),
                flag,
            );
            SeccompRule::new(vec![has_flag.unwrap()]).unwrap()
        };
        let filter = SeccompFilter::new(
            [(call, Vec::from_iter(flag.map(rule)))].into(),
            SeccompAction::Allow,
            SeccompAction::Errno(errno as u32),
            std::env::consts::ARCH.try_into().unwrap(),
        );
        let program = BpfProgram::try_from(filter.unwrap()).unwrap();
        let mut command = self.command(line);
        // A filter binds the thread that loads it, and what that thread starts.
        let filtered = thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            Running::spawn(&mut command)
        });
        filtered.join().unwrap().wait()
    }
}
