//! Gives hibernated apps their memory back for a clean stop: as many at once as fit, and the
//! others when those have gone. No running app gives way for that.

use super::{BlockedBy, Fleet, FleetDecision, Member, Residence};

impl<Id: Copy + Ord> Fleet<Id> {
    pub(super) fn has_stops_to_admit(&self) -> bool {
        (self.members.values())
            .any(|it| matches!(it.summary.residence, Residence::AwaitsStop { .. }))
    }

    /// Needs a fresh reading of the machine.
    pub(super) fn admit_stops(&mut self, decisions: &mut Vec<FleetDecision<Id>>) {
        if !self.has_stops_to_admit() {
            return;
        }
        let mut room = self.spare_memory();
        // With nothing to wait for, one goes ahead whether it fits or not.
        let mut is_freeing = self.members.values().any(Member::frees_memory);
        for (&app, member) in &mut self.members {
            let Residence::AwaitsStop { bytes } = member.summary.residence else {
                continue;
            };
            if !member.summary.stops_later && (bytes <= room || !is_freeing) {
                (room, is_freeing) = (room.saturating_sub(bytes), true);
                decisions.push(FleetDecision::Start(app));
            } else if member.blocked_by.replace(BlockedBy::Stops) != Some(BlockedBy::Stops) {
                decisions.push(FleetDecision::Wait(app, BlockedBy::Stops));
            }
        }
    }

    fn spare_memory(&self) -> u64 {
        let summaries = || self.members.values().map(|member| member.summary);
        let least_free = self.limits.min_free_memory.map_or(0, u64::from);
        let free = self.machine.map_or(0, |(_, machine)| machine.free_memory);
        let used: u64 = summaries().map(|summary| summary.memory).sum();
        let allowed = self.limits.memory.map_or(u64::MAX, u64::from);
        // No reading shows what is still being read back.
        let coming = summaries().map(|summary| match summary.residence {
            Residence::BackToStop { bytes } => bytes,
            Residence::InMemory | Residence::OnDisk | Residence::AwaitsStop { .. } => 0,
        });
        (free.saturating_sub(least_free).saturating_sub(coming.sum()))
            .min(allowed.saturating_sub(used))
    }
}

impl<Id> Member<Id> {
    fn frees_memory(&self) -> bool {
        let is_back_to_stop = matches!(self.summary.residence, Residence::BackToStop { .. });
        (self.is_leaving() || is_back_to_stop) && !self.summary.stops_later
    }
}
