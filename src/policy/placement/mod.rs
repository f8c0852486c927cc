//! Who gets which CPUs. Pure: the same inputs give the same plan. docs/placement.md has the rules.

mod choose;
mod ledger;
mod reason;
mod reveal;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use reason::Demotion;
pub use reveal::reveal;
use serde::{Deserialize, Serialize};

use self::{
    ledger::{Claim, Ledger},
    reason::Grounds,
};
use super::settings::Treatment;
use crate::{
    config::{Config, Mode, profile::Fitted},
    model::{
        container::{Container, ContainerId, Placement, Qos, Tier},
        cpuset::CpuSet,
        millicores::Millicores,
        topology::Topology,
    },
};

/// A container with its settings decided.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub container: Container,
    pub treatment: Treatment,
    /// The CPUs next to each of its devices.
    pub near: Vec<CpuSet>,
}

impl Tenant {
    pub fn new(container: Container, config: &Config, topology: &Topology) -> Self {
        Self {
            treatment: Treatment::of(&container, config, topology),
            near: topology.cpus_near(&container.devices),
            container,
        }
    }

    /// The profile's variables that the container leaves unset. A demoted one gets no more threads
    /// than it has CPUs for, as threads that spin at a barrier then wait on each other.
    pub fn variables_to_set(&self, assignment: &Assignment) -> Vec<(String, String)> {
        let Some(profile) = self.treatment.fitted() else {
            return Vec::new();
        };
        let limit = self.container.limit.map_or(u32::MAX, |limit| limit.rate.whole_cpus());
        let cpus = assignment.cpus.len().min(assignment.owned.len().max(limit as usize));
        let unset = |name: &&String| !self.container.thread_variables.contains_key(*name);
        let value = cpus.min(profile.threads as usize).to_string();
        profile
            .thread_variables
            .iter()
            .filter(unset)
            .map(|name| (name.clone(), value.clone()))
            .collect()
    }

    /// Why it gets no cores of its own, unless it does.
    fn bar_to_owning(&self, mode: Mode) -> Option<&'static str> {
        if self.treatment.sandboxed {
            Some(
                "its runtime is a sandbox, so its cpuset is left alone and its pod is scheduled as one",
            )
        } else if self.treatment.ignore {
            Some("its cpuset is left alone")
        } else if self.treatment.tier != Tier::Critical {
            Some("")
        } else if mode == Mode::Tiers {
            Some("nothing is owned in mode tiers")
        } else if self.treatment.placement == Some(Placement::Open) {
            Some("it asks for open placement")
        } else if self.container.request < Millicores::ONE_CPU {
            Some("owning a core takes a request of 1 CPU or more")
        } else {
            None
        }
    }
}

/// The cores that a container holds, in the order that it got them. It may hold none yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub container: ContainerId,
    pub cores: Vec<CpuSet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub placement: Placement,
    pub owned: CpuSet,
    pub cpus: CpuSet,
    pub demotion: Option<Demotion>,
    grounds: Grounds,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub reserved: CpuSet,
    pub shared: CpuSet,
    /// Owned CPUs that `low` and `background` may borrow.
    pub lent: CpuSet,
    /// Oldest first.
    pub grants: Vec<Grant>,
    /// One for each tenant, in their order.
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub topology: &'a Topology,
    pub config: &'a Config,
    /// The one in force, which need not be the config's.
    pub mode: Mode,
    /// Only the scheduler can take a lent core back.
    pub scheduler_runs: bool,
}

fn settle<'a>(setting: Setting<'a>, tenants: &[&'a Tenant], previous: &[Grant]) -> Ledger<'a> {
    let Setting { topology, config, .. } = setting;
    let (claimants, others): (Vec<&Tenant>, Vec<&Tenant>) =
        tenants.iter().partition(|tenant| tenant.bar_to_owning(setting.mode).is_none());
    let promised = others.iter().filter(|tenant| !tenant.treatment.tier.scavenges());
    let promised = promised.map(|tenant| tenant.container.request).sum();
    let mut ledger =
        Ledger::open(topology, &config.reserved_on(topology), promised, &claimants, previous);
    ledger.settle();
    ledger
}

/// The grants of [`plan`] alone.
pub fn grants(setting: Setting, tenants: &[&Tenant], previous: &[Grant]) -> Vec<Grant> {
    settle(setting, tenants, previous).grants()
}

/// `tenants` are in order of creation.
pub fn plan(setting: Setting, tenants: &[&Tenant], previous: &[Grant]) -> Plan {
    let Setting { topology, config, scheduler_runs, .. } = setting;
    let ledger = settle(setting, tenants, previous);
    let claims: HashMap<&str, &Claim> =
        ledger.claims.iter().map(|claim| (claim.id(), claim)).collect();
    let cpus_held = |lenders_only: bool| {
        let claims =
            ledger.claims.iter().filter(|claim| !lenders_only || claim.tenant.treatment.lend_idle);
        topology.cpus_of(&claims.flat_map(|claim| claim.cores.clone()).collect::<Vec<_>>())
    };
    let mut plan = Plan {
        reserved: config.reserved_on(topology),
        shared: topology.cpus() - &cpus_held(false),
        lent: if scheduler_runs { cpus_held(true) } else { CpuSet::default() },
        grants: ledger.grants(),
        assignments: Vec::new(),
    };
    let borrowable = &plan.shared | &plan.lent;
    let assign = |tenant: &&Tenant| {
        // Hashing every id would be a large part of a reply's time.
        let claim = match tenant.bar_to_owning(setting.mode) {
            None => claims.get(tenant.container.id.as_str()).copied(),
            Some(_) => None,
        };
        assign(setting, &plan, &borrowable, &ledger, tenant, claim)
    };
    plan.assignments = tenants.iter().map(assign).collect();
    plan
}

fn assign(
    setting: Setting,
    plan: &Plan,
    borrowable: &CpuSet,
    ledger: &Ledger,
    tenant: &Tenant,
    claim: Option<&Claim>,
) -> Assignment {
    let Tenant { container, treatment, .. } = tenant;
    let owned = claim.map(|claim| setting.topology.cpus_of(&claim.cores)).unwrap_or_default();
    let placement = claim.map_or(Placement::Open, |claim| placement_of(ledger, claim));
    let borrows = treatment.tier.scavenges() && !plan.lent.is_empty();
    let cpus = match placement {
        _ if container.has_hooked_gpu || treatment.ignore => setting.topology.cpus().clone(),
        Placement::Confined => owned.clone(),
        Placement::Grouped => &plan.shared | &owned,
        Placement::Open if borrows => borrowable.clone(),
        Placement::Open => plan.shared.clone(),
    };

    let demotion = claim.and_then(|claim| Demotion::of(ledger, claim));
    let grounds = Grounds {
        bar: tenant.bar_to_owning(setting.mode).filter(|bar| !bar.is_empty()),
        cores: claim.map(|claim| (claim.cores.len(), ledger.firm_count(claim))),
        lends: owned.overlaps(&plan.lent),
        borrowed: (borrows && !treatment.ignore).then(|| plan.lent.clone()),
    };
    Assignment { placement, owned, cpus, demotion, grounds }
}

fn placement_of(ledger: &Ledger, claim: &Claim) -> Placement {
    let Tenant { container, treatment, .. } = claim.tenant;
    let core_per_cpu = container.pod.qos == Qos::Guaranteed
        && Millicores::of_cpus(claim.cores.len()) >= container.request;
    let asked = treatment.placement.or(treatment.fitted().and_then(Fitted::asks_for));
    let wants_confining = asked.map_or(core_per_cpu, |asked| asked == Placement::Confined);
    if claim.cores.is_empty() {
        Placement::Open
    } else if ledger.need(claim).is_met() && wants_confining && !container.has_hooked_gpu {
        Placement::Confined
    } else {
        Placement::Grouped
    }
}
