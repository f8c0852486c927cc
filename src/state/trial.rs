//! Trying a profile on a running container, for `temper profile refine`.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Node;
use crate::{
    config::{
        Mode,
        profile::{Profile, format},
    },
    model::{container::ContainerId, topology::Topology},
    policy::{placement::ResolvedContainer, settings::Basis},
};

const LEASE: Duration = Duration::from_secs(5);

/// A request to put a profile on a running container for a few seconds. Unless it is repeated, the
/// container goes back to its own profile, so a client that dies leaves nothing behind.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub container: ContainerId,
    /// A number that tells one client's trials from another's.
    pub client: u64,
    pub arm: Arm,
}

/// One of the alternatives that an experiment compares.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Arm {
    /// The container's own profile. Asking for this ends the trial.
    Current,
    NoProfile,
    /// The profile that this YAML describes.
    Profile(String),
}

/// A trial that has been granted.
pub struct Lease {
    client: u64,
    profile: Option<Profile>,
    until: Instant,
}

impl Lease {
    /// Replaces the container's profile. The new profile's number of threads wins over an
    /// annotation's, because that number may be what is on trial.
    pub fn apply(&self, resolved: &mut ResolvedContainer, topology: &Topology) {
        let fit = |profile: &Profile| {
            let gpus = topology.count_gpus(&resolved.container);
            let threads = profile.own_thread_count(topology, gpus).or(resolved.settings.threads);
            (profile.apply(topology, threads, resolved.container.request, gpus), Basis::Trial)
        };
        resolved.settings.profile = self.profile.as_ref().map(fit);
    }
}

impl Node {
    pub(super) fn try_profile(&mut self, trial: &Trial, now: Instant) -> Result<(), String> {
        if self.mode.mode == Mode::Observe {
            return Err("no profile has any effect in mode observe".into());
        }
        let index = self.position(&trial.container).ok_or("the container has gone")?;
        let tracked = &mut self.containers[index];
        if tracked.trial.as_ref().is_some_and(|held| held.client != trial.client) {
            return Err("another `temper profile refine` is running on this container".into());
        }
        let lease = |profile| Some(Lease { client: trial.client, profile, until: now + LEASE });
        tracked.trial = match &trial.arm {
            Arm::Current => None,
            Arm::NoProfile => lease(None),
            Arm::Profile(text) => lease(Some(format::parse_one(text).map_err(|it| it.problem)?)),
        };
        tracked.resolve_again(&self.config, &self.topology);
        self.replan();
        Ok(())
    }

    pub(super) fn end_expired_trials(&mut self, now: Instant) {
        let trials = self.containers.iter_mut().map(|tracked| &mut tracked.trial);
        if trials.filter_map(|trial| trial.take_if(|lease| now > lease.until)).count() > 0 {
            self.resolve_again();
        }
    }
}
