//! What the plugin tells about itself and its containers, and the sockets that it tells it on.

pub mod activity;
pub mod observation;
pub mod reading;
pub mod survey;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use crate::api::NodeStatus;
pub use crate::policy::findings::{Finding, Kind as FindingKind};
pub use activity::Activity;
pub use observation::{ContainerObservation, Observation, ObserveQuery, ThreadObservation};
use serde::{Deserialize, Serialize};
pub use survey::Findings;
use tokio::sync::oneshot;

use crate::{
    config::profile::Catalog,
    model::{container::ContainerId, topology::Topology},
    policy::{
        placement::{Assignment, ResolvedContainer},
        roles::Roles,
    },
    scheduler::Probe,
};

/// The node at one moment, from the task that owns it.
pub struct Snapshot {
    pub node: NodeStatus,
    pub topology: Arc<Topology>,
    pub profiles: Arc<Catalog>,
    pub containers: Vec<PlacedContainer>,
    pub roles: Arc<HashMap<ContainerId, Roles>>,
    /// While the scheduler runs.
    pub probe: Option<Arc<Probe>>,
}

pub struct PlacedContainer {
    pub resolved: ResolvedContainer,
    pub assignment: Assignment,
    /// Below the cgroup root.
    pub cgroup: Option<PathBuf>,
}

impl PlacedContainer {
    pub fn id(&self) -> &ContainerId {
        &self.resolved.container.id
    }
}

/// Puts a profile on a running container for a few seconds. Unless that is asked for again, the
/// container goes back to its own, so a client that dies leaves nothing behind.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub container: ContainerId,
    /// Tells one client's trials from another's.
    pub client: u64,
    pub arm: Arm,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Arm {
    /// Ends the trial.
    Current,
    NoProfile,
    /// Its YAML.
    Profile(String),
}

pub enum Query {
    Snapshot(oneshot::Sender<Snapshot>),
    /// The answer says whether the plugin is being removed, and so has begun to let go.
    Farewell(oneshot::Sender<bool>),
    /// The answer says whether the runtime has been given the cpusets that follow from it.
    Trial(Trial, oneshot::Sender<Result<bool, String>>),
}

/// On four cores of two threads.
#[cfg(test)]
pub fn placed_alone(container: crate::model::container::Container) -> PlacedContainer {
    let (topology, config) =
        (&crate::model::topology::uniform(4, 2), &crate::config::Config::default());
    let resolved = ResolvedContainer::new(container, config, topology);
    let setting = crate::policy::placement::PlacementContext {
        topology,
        config,
        mode: config.mode,
        scheduler_runs: true,
    };
    let assignment =
        crate::policy::placement::plan(setting, &[&resolved], &[]).assignments.remove(0);
    PlacedContainer { resolved, assignment, cgroup: None }
}
