//! How an x86-64 thread makes a system call. Registers are words of `user_regs_struct`.

use std::ffi::c_int;

use libc::{ORIG_RAX, R8, R9, R10, RAX, RDI, RDX, RIP, RSI};

/// `syscall`
pub const INSTRUCTION: &[u8] = &[0x0f, 0x05];
pub const MMAP: i32 = libc::SYS_mmap as i32;
pub const REGISTER_COUNT: usize = 27;
/// The register sets, besides the general one, that a system call changes.
pub const CLOBBERED_SETS: &[c_int] = &[];

pub fn prepare_call(registers: &mut [u64], address: u64, number: u64, args: &[u64]) {
    // Else the kernel would first wind the thread back into the call that was interrupted.
    registers[ORIG_RAX as usize] = u64::MAX;
    registers[RIP as usize] = address;
    registers[RAX as usize] = number;
    for (register, &arg) in [RDI, RSI, RDX, R10, R8, R9].into_iter().zip(args) {
        registers[register as usize] = arg;
    }
}
