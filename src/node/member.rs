//! One container on the node: the cpuset that it has, and whether it is ours to change.

use std::{mem, path::PathBuf, time::Instant};

use tracing::{info, warn};

use super::{state_file::CpusetOrigin, trial::Lease};
use crate::{
    config::{Config, Mode},
    cpuset::CpuSet,
    nri::Sighting,
    placement::{Assignment, Tenant},
    text::printable,
    topology::Topology,
    workload::Container,
};

pub struct Member {
    pub tenant: Tenant,
    pub cgroup: Option<PathBuf>,
    pub has_started: bool,
    /// The cpuset that it has, as far as we know. Empty for none.
    pub applied: CpuSet,
    pub origin: CpusetOrigin,
    /// Its cgroup missed an update that its spec shows, so the spec is not to be believed.
    pub lagging: bool,
    /// Until the runtime confirms that it exists.
    pub announced: Option<Instant>,
    pub last_logged: String,
    pub lease: Option<Lease>,
}

fn tenant(
    container: Container,
    origin: CpusetOrigin,
    config: &Config,
    topology: &Topology,
) -> Tenant {
    let mut tenant = Tenant::new(container, config, topology);
    if origin == CpusetOrigin::Foreign {
        let why = "it arrived with a cpuset from the kubelet's static policy or another plugin; \
                   beside those, set mode: tiers";
        tenant.treatment.ignore = true;
        tenant.treatment.complaints.push(why.into());
    }
    tenant
}

impl Member {
    pub fn new(
        sighting: Sighting,
        origin: CpusetOrigin,
        config: &Config,
        topology: &Topology,
    ) -> Self {
        Self {
            tenant: tenant(sighting.container, origin, config, topology),
            cgroup: sighting.cgroup,
            has_started: sighting.has_started,
            applied: sighting.cpus,
            origin,
            lagging: false,
            announced: None,
            last_logged: String::new(),
            lease: None,
        }
    }

    pub fn id(&self) -> &str {
        &self.tenant.container.id
    }

    pub fn reconsider(&mut self, config: &Config, topology: &Topology) {
        self.tenant = tenant(mem::take(&mut self.tenant.container), self.origin, config, topology);
        if let Some(lease) = &self.lease {
            lease.apply(&mut self.tenant, topology);
        }
    }

    fn is_managed(&self, mode: Mode) -> bool {
        mode == Mode::Full && !self.tenant.treatment.ignore
    }

    /// The cpuset that it should have, unless that is not ours to say.
    pub fn wanted<'a>(
        &self,
        assignment: &'a Assignment,
        mode: Mode,
        all: &'a CpuSet,
    ) -> Option<&'a CpuSet> {
        if self.is_managed(mode) {
            Some(&assignment.cpus)
        } else {
            // Let go of it, but not while it is confined to cores that are no longer its own.
            (self.origin == CpusetOrigin::Ours).then_some(all)
        }
    }

    pub fn update_due<'a>(
        &self,
        assignment: &'a Assignment,
        mode: Mode,
        all: &'a CpuSet,
    ) -> Option<&'a CpuSet> {
        let effective = if self.applied.is_empty() { all } else { &self.applied };
        self.wanted(assignment, mode, all)
            .filter(|&wanted| wanted != effective && !self.tenant.container.has_hooked_gpu)
    }

    pub fn give(&mut self, cpus: &CpuSet, mode: Mode) {
        self.applied = cpus.clone();
        self.lagging = false;
        self.origin =
            if self.is_managed(mode) { CpusetOrigin::Ours } else { CpusetOrigin::Unmanaged };
    }

    pub fn log_if_changed(&mut self, Assignment { owned, reason, .. }: &Assignment) {
        let news =
            if owned.is_empty() { reason.clone() } else { format!("CPUs {owned}: {reason}") };
        if news == self.last_logged {
            return;
        }
        if self.tenant.treatment.complaints.is_empty() {
            info!("{}: {}", self.tenant.container, printable(&news));
        } else {
            warn!("{}: {}", self.tenant.container, printable(&news));
        }
        self.last_logged = news;
    }
}
