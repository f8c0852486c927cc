//! What the node keeps about one container.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem,
    path::PathBuf,
    time::Instant,
};

use tracing::{info, warn};

use super::{
    RuntimeContainer,
    reconciler::{CpusetOrigin, CpusetState},
    trial::Lease,
};
use crate::{
    config::Config,
    model::{millicores::Millicores, text::printable, topology::Topology},
    policy::placement::{self, Assignment, ResolvedContainer},
};

/// A search that compares these first need not fetch every container's ID from memory.
#[derive(Clone, Copy, PartialEq)]
pub struct IdHash(u64);

impl IdHash {
    /// Hashes a container's or a pod's ID.
    pub fn of(id: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(id))
    }
}

/// A container on the node, from its CreateContainer request until it stops.
pub struct TrackedContainer {
    pub resolved: ResolvedContainer,
    pub id_hash: IdHash,
    pub pod_hash: IdHash,
    /// The path of its cgroup, below the cgroup root.
    pub cgroup: Option<PathBuf>,
    pub has_started: bool,
    /// The request that its CPU shares stand for. It is also the request that counts, unless the
    /// container inherits its shares.
    pub runtime_request: Millicores,
    /// The same when it was created, or first seen.
    pub first_request: Millicores,
    /// Its shares were its pod's limit when it was first seen, as inherited shares are.
    pub may_inherit_shares: bool,
    /// The other containers in its pod prove that they are inherited.
    pub inherits_shares: bool,
    pub cpuset: CpusetState,
    /// When its creation was requested, until the runtime confirms that it exists.
    pub unconfirmed_since: Option<Instant>,
    /// The profile that is on trial in place of its own.
    pub trial: Option<Lease>,
    last_log_line: String,
    /// The assignment that the last line was made from. It saves wording the line for every plan.
    last_logged: Option<Assignment>,
}

impl TrackedContainer {
    /// Resolves the container's settings. If `origin` is not known, its cpuset's shape decides.
    pub fn new(
        new: RuntimeContainer,
        origin: Option<CpusetOrigin>,
        config: &Config,
        topology: &Topology,
    ) -> Self {
        let runtime_request = new.container.request;
        let resolved = ResolvedContainer::new(new.container, config, topology);
        let origin = origin.unwrap_or_else(|| {
            match placement::could_assign(&resolved, &new.spec_cpus, config, topology) {
                true => CpusetOrigin::Unmanaged,
                false => CpusetOrigin::Foreign,
            }
        });
        Self {
            id_hash: IdHash::of(&resolved.container.id),
            pod_hash: IdHash::of(&resolved.container.pod.id),
            resolved,
            cgroup: new.cgroup,
            runtime_request,
            first_request: runtime_request,
            may_inherit_shares: new.pod_limit.is_some_and(|limit| limit.rate == runtime_request),
            inherits_shares: false,
            has_started: new.has_started,
            cpuset: CpusetState::new(new.spec_cpus, origin),
            unconfirmed_since: None,
            trial: None,
            last_log_line: String::new(),
            last_logged: None,
        }
    }

    /// Takes over what a Synchronize does not say, from the same container's earlier entry.
    pub fn inherit(&mut self, earlier: Self, topology: &Topology) {
        self.last_log_line = earlier.last_log_line;
        self.has_started |= earlier.has_started;
        self.cpuset.inherit(earlier.cpuset);
        self.trial = earlier.trial;
        self.apply_trial(topology);
    }

    /// Returns the runtime's ID for the container.
    pub fn id(&self) -> &str {
        &self.resolved.container.id
    }

    /// Decides its settings again, after a change to it, the config or the machine.
    pub fn resolve_again(&mut self, config: &Config, topology: &Topology) {
        let container = mem::take(&mut self.resolved.container);
        self.resolved = ResolvedContainer::new(container, config, topology);
        self.last_logged = None;
        self.apply_trial(topology);
    }

    fn apply_trial(&mut self, topology: &Topology) {
        if let Some(trial) = &self.trial {
            trial.apply(&mut self.resolved, topology);
        }
    }

    /// Whether something else sets its cpuset, though the plugin was not told to ignore it.
    pub fn has_another_manager(&self) -> bool {
        self.cpuset.origin() == CpusetOrigin::Foreign && !self.resolved.settings.ignore
    }

    /// Logs the cores that it owns and the reason, unless the last line said the same.
    pub fn log_if_changed(&mut self, assignment: &Assignment) {
        if self.last_logged.as_ref().is_some_and(|last| last.has_same_reason(assignment)) {
            return;
        }
        self.last_logged = Some(assignment.clone());
        let (owned, reason) = (&assignment.owned, assignment.reason(&self.resolved));
        let line = if owned.is_empty() { reason } else { format!("CPUs {owned}: {reason}") };
        if line == self.last_log_line {
            return;
        }
        if self.resolved.settings.complaints.is_empty() {
            info!("{}: {}", self.resolved.container, printable(&line));
        } else {
            warn!("{}: {}", self.resolved.container, printable(&line));
        }
        self.last_log_line = line;
    }
}
