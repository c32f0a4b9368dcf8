//! How an AArch64 thread makes a system call. Registers are words of `user_pt_regs`.

use std::ffi::c_int;

const PC: usize = 32;
const NT_ARM_SVE: c_int = 0x405;

/// `svc #0`
pub const INSTRUCTION: &[u8] = &0xd400_0001_u32.to_le_bytes();
pub const MMAP: i32 = libc::SYS_mmap as i32;
pub const REGISTER_COUNT: usize = 34;
/// The register sets, besides the general one, that a system call changes.
pub const CLOBBERED_SETS: &[c_int] = &[NT_ARM_SVE];

/// The kernel has wound an interrupted call back before the stop, so the saved registers
/// start it again by themselves.
pub fn prepare_call(registers: &mut [u64], address: u64, number: u64, args: &[u64]) {
    registers[PC] = address;
    registers[8] = number;
    registers[..args.len()].copy_from_slice(args);
}
