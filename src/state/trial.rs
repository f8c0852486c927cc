//! A profile on trial: it stands in for a container's own until its lease runs out.

use std::time::{Duration, Instant};

use crate::{
    config::profile::{Profile, format},
    model::topology::Topology,
    monitor::{Arm, Trial},
    policy::{placement::ResolvedContainer, settings::Basis},
};

const LEASE: Duration = Duration::from_secs(5);

pub struct Lease {
    client: u64,
    profile: Option<Profile>,
    until: Instant,
}

impl Lease {
    /// What the container has once `trial` is granted.
    pub fn after(held: Option<&Self>, trial: &Trial, now: Instant) -> Result<Option<Self>, String> {
        if held.is_some_and(|held| held.client != trial.client) {
            return Err("another `temper profile refine` is running on this container".into());
        }
        let profile = match &trial.arm {
            Arm::Current => return Ok(None),
            Arm::NoProfile => None,
            Arm::Profile(text) => Some(format::parse_one(text).map_err(|fault| fault.problem)?),
        };
        Ok(Some(Self { client: trial.client, profile, until: now + LEASE }))
    }

    pub fn has_run_out(&self, now: Instant) -> bool {
        now > self.until
    }

    /// Here the profile's number of threads wins, as that may be what is on trial.
    pub fn apply(&self, resolved: &mut ResolvedContainer, topology: &Topology) {
        let fit = |profile: &Profile| {
            let threads = profile.own_thread_count(topology).or(resolved.settings.threads);
            (profile.fit(topology, threads, resolved.container.request), Basis::Trial)
        };
        resolved.settings.profile = self.profile.as_ref().map(fit);
    }
}
