//! An architecture whose registers zso does not know. No thread is seized on it.

pub const INSTRUCTION: &[u8] = &[];
pub const MMAP: i32 = -1;
pub const REGISTER_COUNT: usize = 0;
pub const CLOBBERED_SETS: &[std::ffi::c_int] = &[];

pub fn prepare_call(_registers: &mut [u64], _address: u64, _number: u64, _args: &[u64]) {}
