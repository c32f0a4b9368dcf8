//! Names for apps and instances. None is used twice, so a stale one finds nothing.

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AppId(pub(super) u32);

/// A later instance has a greater `serial`, whatever its app.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct InstanceId {
    pub app: AppId,
    pub serial: u64,
}

/// Counts up, for the other things that an answer from off the loop may outlive.
#[derive(Default)]
pub struct Counter(usize);

impl Counter {
    pub fn next(&mut self) -> usize {
        self.0 += 1;
        self.0
    }
}
