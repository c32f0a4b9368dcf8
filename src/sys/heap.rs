//! Has glibc's allocator give back what a supervisor has freed. Other C libraries do so by
//! themselves.

/// An arena for each thread would keep pages that `trim` does not reach.
pub fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Returns freed memory to the kernel.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no precondition.
    unsafe {
        libc::malloc_trim(0);
    }
}
