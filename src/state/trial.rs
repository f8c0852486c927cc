//! Trying a profile or a tier on a running container, for `temper profile refine` and `temper trial`.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Node;
use crate::{
    config::{
        Mode,
        profile::{Profile, format},
    },
    model::{
        container::{ContainerId, Tier},
        topology::Topology,
    },
    policy::{placement::ResolvedContainer, settings::Basis},
};

const LEASE: Duration = Duration::from_secs(5);

/// A request to put a profile or a tier on a running container for a few seconds. Unless it is repeated, the
/// container goes back to its own, so a client that dies leaves nothing behind.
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
    /// The container's own settings. Asking for this ends the trial.
    Current,
    NoProfile,
    /// The profile that this YAML describes.
    Profile(String),
    Tier(Tier),
}

/// A trial that has been granted.
pub struct Lease {
    client: u64,
    change: Change,
    until: Instant,
}

enum Change {
    Profile(Option<Profile>),
    Tier(Tier),
}

impl Lease {
    /// Replaces the container's profile or tier. A new profile's number of threads wins over an
    /// annotation's, because that number may be what is on trial.
    pub fn apply(&self, resolved: &mut ResolvedContainer, topology: &Topology) {
        let fit = |profile: &Profile| {
            let gpus = topology.count_gpus(&resolved.container);
            let threads = profile.own_thread_count(topology, gpus).or(resolved.settings.threads);
            (profile.apply(topology, threads, resolved.container.request, gpus), Basis::Trial)
        };
        match &self.change {
            Change::Profile(profile) => resolved.settings.profile = profile.as_ref().map(fit),
            Change::Tier(tier) => {
                (resolved.settings.tier, resolved.settings.tier_basis) = (*tier, Basis::Trial);
                resolved.settings.tier_names_container = true;
            }
        }
    }
}

impl Node {
    pub(super) fn try_profile(&mut self, trial: &Trial, now: Instant) -> Result<(), String> {
        if self.mode.mode == Mode::Observe {
            return Err("nothing is enforced in mode observe; annotate this node with mode.temper.nri.io=full".into());
        }
        let index = self.position(&trial.container).ok_or("the container has gone")?;
        let tracked = &mut self.containers[index];
        if tracked.trial.as_ref().is_some_and(|held| held.client != trial.client) {
            return Err("another trial is running on this container".into());
        }
        let lease = |change| Some(Lease { client: trial.client, change, until: now + LEASE });
        tracked.trial = match &trial.arm {
            Arm::Current => None,
            Arm::NoProfile => lease(Change::Profile(None)),
            Arm::Tier(tier) => lease(Change::Tier(*tier)),
            Arm::Profile(text) => {
                lease(Change::Profile(Some(format::parse_one(text).map_err(|it| it.problem)?)))
            }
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
