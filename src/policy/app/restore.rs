//! Finds room for a hibernated instance that is wanted back. It is the app's only instance, and
//! until it runs again no other is started and no client is steered.

use super::{Admission, Lifecycle};
use crate::policy::fleet::StartRequest;
use crate::policy::instance::{InstancePolicy, RestoreFor};
use crate::policy::{Action, PolicyContext};
use crate::protocol::{Lane, Observation};

impl Lifecycle {
    pub(super) fn is_hibernating(&self) -> bool {
        self.all().any(InstancePolicy::is_hibernating)
    }

    pub(super) fn restore_if_wanted(
        &mut self,
        observation: &Observation,
        cx: &mut PolicyContext<'_>,
    ) {
        let (room, earlier) = (self.room.take(), self.start_request());
        let Some(instance) = self.instances.0.iter_mut().flatten().next() else {
            return;
        };
        if Lane::BOTH.iter().any(|&lane| observation.waiting(lane) > 0) {
            instance.touch(cx);
        }
        let mut start_request = None;
        match (instance.restore_for(), room) {
            (Some(RestoreFor::LastClients), _) | (Some(_), Some(Admission::Granted)) => {
                instance.restore(cx)
            }
            (Some(RestoreFor::Clients), Some(Admission::Denied)) => {
                instance.stay_hibernated();
                self.wake_requested = false;
                self.stop_keeping();
                cx.actions.extend(Lane::BOTH.map(|lane| Action::Refuse {
                    lane,
                    address: None,
                }));
            }
            (Some(RestoreFor::Clients), None) => {
                start_request = earlier.or(Some(StartRequest {
                    since: cx.now,
                    urgent: true,
                    incumbent: false,
                }));
            }
            // The fleet knows that wish by the instance's residence.
            (Some(RestoreFor::Stop) | None, _) => {}
        }
        self.set_start_request(start_request);
    }
}
