//! What the pieces of an instance need to know of the whole.

use crate::policy::InstanceEvent;
use crate::process::Tag;
use crate::protocol::Lane;
use crate::supervisor::context::Context;
use crate::supervisor::ids::InstanceId;

#[derive(Clone, Copy)]
pub struct Handle {
    pub id: InstanceId,
    /// A move changes it.
    pub lane: Lane,
    /// The processes of its `command`, while there are any.
    pub tag: Option<Tag>,
}

impl Handle {
    /// Tells the app's policy.
    pub fn report(self, event: InstanceEvent, cx: &mut Context) {
        cx.events.report(self.id.app, self.lane, event);
    }

    pub fn pid(self, cx: &Context) -> Option<u32> {
        let pid = cx.processes.tracker.main_pid(self.tag?)?;
        Some(pid.as_raw() as u32)
    }

    /// Such as " (pid 4250)".
    pub fn with_pid(self, cx: &Context) -> String {
        (self.pid(cx)).map_or(String::new(), |pid| format!(" (pid {pid})"))
    }
}
