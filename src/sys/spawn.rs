//! Starts a process at a cost that does not grow with zso's memory or descriptors, and
//! without waiting for the file system.
//!
//! The child shares zso's memory until it calls `execve`, and zso's descriptor table for its
//! first few calls. zso waits only for those; `chdir` and `execve` run beside the loop. So the
//! child may not allocate, panic or touch `errno`: it makes raw system calls on a [`SpawnSpec`]
//! that was prepared for it.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU8, AtomicU32};
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::time::TimeSpec;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, dup3};
use syscalls::{Errno, Sysno, syscall};

use super::credentials::Credentials;
use super::locks_limit;
use super::seccomp::Filter;

const STACK_BYTES: usize = 32 * 1024;
const SLOTS: usize = 8;
const SHELL: &CStr = c"/bin/sh";

/// The values of `Shared::stage`. The kernel writes `DETACHED` at `execve` or exit.
const DETACHED: u32 = 0;
const SHARES_DESCRIPTORS: u32 = 1;
const SHARES_MEMORY: u32 = 2;

/// The signals that zso handles or ignores. It has settled that before its first spawn.
static CLAIMED_SIGNALS: LazyLock<Vec<c_int>> = LazyLock::new(|| {
    let is_claimed = |&signal: &c_int| {
        let mut action = [0u64; 4];
        // SAFETY: the kernel writes one action, which fits in every layout.
        let _ = unsafe { syscall!(Sysno::rt_sigaction, signal, 0, action.as_mut_ptr(), 8) };
        action != [0; 4]
    };
    (1..=64).filter(is_claimed).collect()
});

pub struct SpawnSpec {
    /// The paths to try, in order.
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<Cow<'static, CStr>>,
    /// Variables that are set to the child's own pid.
    pub pid_variables: Vec<&'static str>,
    pub dir: CString,
    /// The soft and hard `RLIMIT_LOCKS`.
    pub locks_limit: [u64; 2],
    /// The soft and hard `RLIMIT_NOFILE`.
    pub files_limit: [u64; 2],
    pub filter: Option<Filter>,
    /// For a child that gets no `filter`. It sends nothing to zso, and needs root.
    pub guard: Option<Filter>,
    pub credentials: Option<Credentials>,
}

/// Where a child gave up before it became the program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Prepare = 1,
    EnterDir,
    Execute,
}

struct Shared {
    spec: SpawnSpec,
    /// A spare entry, then argv and its null.
    argv: Vec<AtomicPtr<c_char>>,
    env: Vec<*const c_char>,
    /// `NAME=` and room for a pid, with the offset of that room.
    pid_entries: Vec<(Box<[AtomicU8]>, usize)>,
    /// The descriptors that become 0, 1, 2…
    sources: Vec<RawFd>,
    claimed_signals: &'static [c_int],
    stage: AtomicU32,
    /// The filter's notification descriptor, or a negated errno.
    notifier: AtomicI32,
    has_guard: AtomicBool,
    failed_step: AtomicU8,
    failed_errno: AtomicI32,
    stack: Box<[MaybeUninit<u128>]>,
}

/// A started child. Keep it until the child is reaped, to learn why it could not start.
pub struct Child {
    pub pid: Pid,
    shared: NonNull<Shared>,
}

/// The notification descriptor of the spec's filter, or why the filter was not loaded.
pub type SeccompFd = Option<io::Result<OwnedFd>>;

/// Holds low descriptor numbers to pass descriptors through: a child copies the table up to
/// the highest one that it needs.
pub struct Spawner {
    null: OwnedFd,
    slots: Vec<OwnedFd>,
}

impl Spawner {
    /// Call this before opening many descriptors.
    pub fn new() -> io::Result<Spawner> {
        let null = OwnedFd::from(File::options().read(true).write(true).open("/dev/null")?);
        let slots = (0..SLOTS)
            .map(|_| null.try_clone())
            .collect::<io::Result<_>>()?;
        Ok(Spawner { null, slots })
    }

    /// `fds` become the child's 0, 1, 2…, with /dev/null for `None`.
    pub fn spawn(
        &mut self,
        spec: SpawnSpec,
        fds: &[Option<BorrowedFd<'_>>],
    ) -> io::Result<(Child, SeccompFd)> {
        let mut used = 0;
        let mut sources = Vec::with_capacity(fds.len());
        for fd in fds {
            let fd = fd.unwrap_or(self.null.as_fd());
            let mut source = fd.as_raw_fd();
            // A slot only saves time, so the descriptor itself serves if there is none.
            if let Some(slot) = self.slots.get_mut(used)
                && source > 64
                && dup3(fd, slot, OFlag::O_CLOEXEC).is_ok()
            {
                source = slot.as_raw_fd();
                used += 1;
            }
            sources.push(source);
        }
        let child = clone(Shared::new(spec, sources));
        for slot in &mut self.slots[..used] {
            dup3(&self.null, slot, OFlag::O_CLOEXEC).expect("both descriptors are open");
        }
        child
    }
}

impl Shared {
    fn new(spec: SpawnSpec, sources: Vec<RawFd>) -> Box<Shared> {
        let pid_entries: Vec<(Box<[AtomicU8]>, usize)> = spec
            .pid_variables
            .iter()
            .map(|name| {
                let bytes = name.bytes().chain([b'=']).chain([0; 11]);
                (bytes.map(AtomicU8::new).collect(), name.len() + 1)
            })
            .collect();
        let argv = [ptr::null()]
            .into_iter()
            .chain(spec.argv.iter().map(|word| word.as_ptr()))
            .chain([ptr::null()])
            .map(|word: *const c_char| AtomicPtr::new(word.cast_mut()))
            .collect();
        let env = (spec.env.iter().map(|entry| entry.as_ptr()))
            .chain(pid_entries.iter().map(|(entry, _)| entry.as_ptr().cast()))
            .chain([ptr::null()])
            .collect();
        Box::new(Shared {
            spec,
            argv,
            env,
            pid_entries,
            sources,
            claimed_signals: &CLAIMED_SIGNALS,
            stage: AtomicU32::new(SHARES_DESCRIPTORS),
            notifier: AtomicI32::new(-libc::ESRCH),
            has_guard: AtomicBool::new(false),
            failed_step: AtomicU8::new(0),
            failed_errno: AtomicI32::new(0),
            stack: Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()),
        })
    }
}

fn clone(mut shared: Box<Shared>) -> io::Result<(Child, SeccompFd)> {
    let stack_top = shared.stack.as_mut_ptr_range().end.cast::<c_void>();
    let mut child = Child {
        pid: Pid::from_raw(0),
        shared: NonNull::from(Box::leak(shared)),
    };
    let shared = child.shared();
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;

    // One of zso's handlers must not run in the child, on memory that both share.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    // SAFETY: `Child` frees `shared`, which holds the stack, only once `stage` is `DETACHED`,
    // that is when the child no longer uses this memory. The child follows the rules at the top
    // of this file.
    let pid = unsafe { libc::clone(child_main, stack_top, flags, child.shared.as_ptr().cast()) };
    let error = io::Error::last_os_error();
    mask.and_then(|mask| mask.thread_set_mask())
        .expect("the masks are valid");
    if pid < 0 {
        shared.stage.store(DETACHED, Relaxed);
        return Err(error);
    }

    let pid = Pid::from_raw(pid);
    wait_for_own_descriptors(pid, &shared.stage);
    let notifier = shared
        .spec
        .filter
        .as_ref()
        .map(|_| match shared.notifier.load(Acquire) {
            // SAFETY: the child opened it in the shared table, and nothing else owns it.
            fd @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
            errno => Err(io::Error::from_raw_os_error(-errno)),
        });
    child.pid = pid;
    Ok((child, notifier))
}

/// A child that is killed before its first call clears nothing, so a long wait looks for that.
fn wait_for_own_descriptors(child: Pid, stage: &AtomicU32) {
    let patience = TimeSpec::from_duration(Duration::from_millis(20));
    let has_exited = || {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(child), flags) != Ok(WaitStatus::StillAlive)
    };
    while stage.load(Acquire) == SHARES_DESCRIPTORS {
        // SAFETY: the word and the timeout are valid.
        let waited = unsafe {
            syscall!(
                Sysno::futex,
                stage.as_ptr(),
                libc::FUTEX_WAIT,
                SHARES_DESCRIPTORS,
                ptr::from_ref(patience.as_ref())
            )
        };
        if waited == Err(Errno::ETIMEDOUT) && has_exited() {
            stage.store(DETACHED, Relaxed);
        }
    }
}

impl Child {
    fn shared(&self) -> &Shared {
        // SAFETY: it lives until `drop`, and the child changes only its atomics and its stack.
        unsafe { self.shared.as_ref() }
    }

    pub fn has_guard(&self) -> bool {
        self.shared().has_guard.load(Acquire)
    }

    /// Whether it has become the program.
    pub fn has_executed(&self) -> bool {
        self.shared().stage.load(Acquire) == DETACHED && self.failure().is_none()
    }

    /// Why a child that has exited never became the program.
    pub fn failure(&self) -> Option<(Step, io::Error)> {
        let shared = self.shared();
        let step = shared.failed_step.load(Acquire);
        let step = [Step::Prepare, Step::EnterDir, Step::Execute]
            .into_iter()
            .find(|&known| known as u8 == step)?;
        Some((
            step,
            io::Error::from_raw_os_error(shared.failed_errno.load(Relaxed)),
        ))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.shared().stage.load(Acquire) == DETACHED {
            // SAFETY: it came from `Box::leak`, and the child has left this memory.
            drop(unsafe { Box::from_raw(self.shared.as_ptr()) });
        }
    }
}

extern "C" fn child_main(shared: *mut c_void) -> c_int {
    // SAFETY: `clone` passes a `Shared` that outlives the child's use of this memory.
    let shared = unsafe { &*shared.cast::<Shared>() };
    // SAFETY: this is the child, with all signals blocked.
    let (step, errno) = match unsafe { prepare(shared) } {
        // SAFETY: as above; the path is a C string.
        Ok(()) => match unsafe { syscall!(Sysno::chdir, shared.spec.dir.as_ptr()) } {
            // SAFETY: as above.
            Ok(_) => (Step::Execute, unsafe { execute(shared) }),
            Err(errno) => (Step::EnterDir, errno),
        },
        Err(errno) => (Step::Prepare, errno),
    };
    shared.failed_errno.store(errno.into_raw(), Relaxed);
    shared.failed_step.store(step as u8, Release);
    127
}

/// # Safety
/// Only for the child.
unsafe fn prepare(shared: &Shared) -> Result<(), Errno> {
    let spec = &shared.spec;
    let count = shared.sources.len();
    let above = shared
        .sources
        .iter()
        .fold(count, |above, &fd| above.max(fd as usize + 1));
    // SAFETY: every pointer is to memory that `shared` or this frame keeps alive, of the size
    // that the call expects. Descriptors change only after the table is the child's own.
    unsafe {
        // What `CLONE_CHILD_CLEARTID` would do, which musl's `clone` refuses.
        syscall!(Sysno::set_tid_address, shared.stage.as_ptr())?;
        locks_limit::set(&spec.locks_limit)?;
        syscall!(Sysno::setsid)?;
        if let Some(filter) = &spec.filter {
            let loaded = filter.load().unwrap_or_else(|errno| -errno.into_raw());
            shared.notifier.store(loaded, Release);
        } else if let Some(guard) = &spec.guard {
            shared.has_guard.store(guard.load_if_privileged(), Release);
        }
        syscall!(
            Sysno::close_range,
            above,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE
        )?;
        shared.stage.store(SHARES_MEMORY, Release);
        syscall!(Sysno::futex, shared.stage.as_ptr(), libc::FUTEX_WAKE, 1)?;

        // A source may sit on another's target, so all move out of the way first.
        for (index, &source) in shared.sources.iter().enumerate() {
            syscall!(Sysno::dup3, source, above + index, 0)?;
        }
        for index in 0..count {
            syscall!(Sysno::dup3, above + index, index, 0)?;
        }
        syscall!(Sysno::close_range, count, u32::MAX, 0)?;
        syscall!(
            Sysno::prlimit64,
            0,
            libc::RLIMIT_NOFILE,
            spec.files_limit.as_ptr(),
            0
        )?;

        // After the filter: root needs no `no_new_privs` for it, so setuid helpers still work.
        if let Some(credentials) = &spec.credentials {
            credentials.assume(true)?;
        }

        let pid = syscall!(Sysno::getpid)?;
        for (entry, offset) in &shared.pid_entries {
            let digits = (0..=pid.checked_ilog10().unwrap_or(0)).rev();
            for (byte, power) in entry.iter().skip(*offset).zip(digits) {
                byte.store(b'0' + (pid / 10usize.pow(power) % 10) as u8, Relaxed);
            }
        }

        // All zeros is the default action, and the empty mask, in every layout.
        let zeros = [0u64; 4];
        for &signal in shared.claimed_signals {
            let _ = syscall!(Sysno::rt_sigaction, signal, zeros.as_ptr(), 0, 8);
        }
        syscall!(
            Sysno::rt_sigprocmask,
            libc::SIG_SETMASK,
            zeros.as_ptr(),
            0,
            8
        )?;
    }
    Ok(())
}

/// Tries each program by the rules of `execvp`, and returns only if none can be run.
///
/// # Safety
/// Only for the child.
unsafe fn execute(shared: &Shared) -> Errno {
    let (argv, env) = (shared.argv.as_ptr(), shared.env.as_ptr());
    let mut cause = Errno::ENOENT;
    for program in &shared.spec.programs {
        // SAFETY: both arrays end in a null, and `argv` has a spare entry and at least one
        // more. Only the child uses them.
        unsafe {
            match syscall!(Sysno::execve, program.as_ptr(), argv.add(1), env) {
                Err(Errno::ENOEXEC) => {
                    for (entry, word) in shared.argv.iter().zip([SHELL, program]) {
                        entry.store(word.as_ptr().cast_mut(), Relaxed);
                    }
                    let _ = syscall!(Sysno::execve, SHELL.as_ptr(), argv, env);
                    return Errno::ENOEXEC;
                }
                Ok(_) | Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                Err(Errno::EACCES) => cause = Errno::EACCES,
                Err(errno) => return errno,
            }
        }
    }
    cause
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_child_that_ends_without_clearing_its_stage_is_not_waited_for() {
        let mut child = Command::new("true").spawn().unwrap();
        let stage = AtomicU32::new(SHARES_DESCRIPTORS);
        wait_for_own_descriptors(Pid::from_raw(child.id() as i32), &stage);
        assert_eq!(stage.into_inner(), DETACHED);
        assert!(child.wait().unwrap().success(), "it is left to be reaped");
    }
}
