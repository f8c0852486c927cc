//! One container on the node: the cpuset that it has, and whether it is ours to change.

use std::{mem, path::PathBuf, time::Instant};

use tracing::{info, warn};

use super::{audit::History, regime::Regime, state_file::CpusetOrigin, trial::Lease};
use crate::{
    config::{Config, Mode},
    model::{cpuset::CpuSet, text::printable, topology::Topology},
    nri::RuntimeContainer,
    policy::placement::{Assignment, ResolvedContainer},
};

pub struct Member {
    pub resolved: ResolvedContainer,
    pub cgroup: Option<PathBuf>,
    pub has_started: bool,
    /// The cpuset that it has, as far as we know. Empty for none.
    pub applied: CpuSet,
    pub origin: CpusetOrigin,
    /// Its cgroup and its spec may differ, so the spec is not to be believed and is due an update.
    pub astray: bool,
    /// Until the runtime confirms that it exists.
    pub announced: Option<Instant>,
    pub last_logged: String,
    /// What that was worded from, until the tenant changes.
    last_explained: Option<Assignment>,
    pub lease: Option<Lease>,
    pub history: History,
}

impl Member {
    pub fn new(
        sighting: RuntimeContainer,
        origin: CpusetOrigin,
        config: &Config,
        topology: &Topology,
    ) -> Self {
        Self {
            resolved: ResolvedContainer::new(sighting.container, config, topology),
            cgroup: sighting.cgroup,
            has_started: sighting.has_started,
            applied: sighting.cpus,
            origin,
            astray: false,
            announced: None,
            last_logged: String::new(),
            last_explained: None,
            lease: None,
            history: History::default(),
        }
    }

    pub fn id(&self) -> &str {
        &self.resolved.container.id
    }

    pub fn reconsider(&mut self, config: &Config, topology: &Topology) {
        self.resolved =
            ResolvedContainer::new(mem::take(&mut self.resolved.container), config, topology);
        self.last_explained = None;
        if let Some(lease) = &self.lease {
            lease.apply(&mut self.resolved, topology);
        }
    }

    pub fn is_managed(&self, regime: &Regime) -> bool {
        regime.mode == Mode::Full && !self.resolved.settings.ignore
    }

    /// The cpuset that it should have, unless that is not ours to say.
    pub fn wanted<'a>(
        &self,
        assignment: &'a Assignment,
        regime: &Regime,
        all: &'a CpuSet,
    ) -> Option<&'a CpuSet> {
        if self.is_managed(regime) {
            Some(&assignment.cpus)
        } else {
            // Let go of it, but not while it is confined to cores that are no longer its own.
            (self.origin == CpusetOrigin::Ours && regime.lets_go()).then_some(all)
        }
    }

    /// The cpuset that its cgroup or its spec still lacks.
    pub fn update_due<'a>(
        &self,
        assignment: &'a Assignment,
        regime: &Regime,
        all: &'a CpuSet,
    ) -> Option<&'a CpuSet> {
        self.wanted(assignment, regime, all)
            .filter(|&wanted| self.astray || !self.has(wanted, all))
            .filter(|_| !self.resolved.container.has_hooked_gpu)
    }

    /// The cgroup is believed before the spec, which an earlier process may have gone round.
    pub fn note_actual(&mut self, actual: Option<CpuSet>) {
        if let Some(actual) = actual.filter(|actual| !actual.is_empty() && *actual != self.applied)
        {
            (self.applied, self.astray) = (actual, true);
        }
    }

    pub fn has(&self, cpus: &CpuSet, all: &CpuSet) -> bool {
        cpus == if self.applied.is_empty() { all } else { &self.applied }
    }

    /// A cpuset that was already right is ours too, to undo when the time comes.
    pub fn adopt(&mut self, regime: &Regime) {
        if self.is_managed(regime) {
            self.origin = CpusetOrigin::Ours;
        }
    }

    pub fn has_rival(&self) -> bool {
        self.origin == CpusetOrigin::Foreign && !self.resolved.settings.ignore
    }

    pub fn give(&mut self, cpus: &CpuSet, regime: &Regime) {
        self.applied = cpus.clone();
        self.astray = false;
        self.origin =
            if self.is_managed(regime) { CpusetOrigin::Ours } else { CpusetOrigin::Unmanaged };
    }

    pub fn log_if_changed(&mut self, assignment: &Assignment) {
        if self.last_explained.as_ref().is_some_and(|last| last.reads_like(assignment)) {
            return;
        }
        self.last_explained = Some(assignment.clone());
        let (owned, reason) = (&assignment.owned, assignment.reason(&self.resolved));
        let news = if owned.is_empty() { reason } else { format!("CPUs {owned}: {reason}") };
        if news == self.last_logged {
            return;
        }
        if self.resolved.settings.complaints.is_empty() {
            info!("{}: {}", self.resolved.container, printable(&news));
        } else {
            warn!("{}: {}", self.resolved.container, printable(&news));
        }
        self.last_logged = news;
    }
}
