//! Who gets which CPUs. Pure: the same inputs give the same plan. docs/placement.md has the rules.

mod allocator;
mod choose;
mod reason;
mod recover;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use reason::Demotion;
pub use recover::recover;
use serde::{Deserialize, Serialize};

use self::{
    allocator::{Allocator, Claim},
    reason::Grounds,
};
use super::settings::Settings;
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
pub struct ResolvedContainer {
    pub container: Container,
    pub settings: Settings,
    /// The CPUs next to each of its devices.
    pub near: Vec<CpuSet>,
}

impl ResolvedContainer {
    pub fn new(container: Container, config: &Config, topology: &Topology) -> Self {
        Self {
            settings: Settings::of(&container, config, topology),
            near: topology.cpus_near(&container.devices),
            container,
        }
    }

    /// The profile's variables that the container leaves unset. A demoted one gets no more threads
    /// than it has CPUs for, as threads that spin at a barrier then wait on each other.
    pub fn variables_to_set(&self, assignment: &Assignment) -> Vec<(String, String)> {
        let Some(profile) = self.settings.fitted() else {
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
        if self.settings.sandboxed {
            Some(
                "its runtime is a sandbox, so its cpuset is left alone and its pod is scheduled as one",
            )
        } else if self.settings.ignore {
            Some("its cpuset is left alone")
        } else if self.settings.tier != Tier::Critical {
            Some("")
        } else if mode == Mode::Tiers {
            Some("nothing is owned in mode tiers")
        } else if self.settings.placement == Some(Placement::Open) {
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
pub struct PlacementContext<'a> {
    pub topology: &'a Topology,
    pub config: &'a Config,
    /// The one in force, which need not be the config's.
    pub mode: Mode,
    /// Only the scheduler can take a lent core back.
    pub scheduler_runs: bool,
}

fn settle<'a>(
    context: PlacementContext<'a>,
    containers: &[&'a ResolvedContainer],
    previous: &[Grant],
) -> Allocator<'a> {
    let PlacementContext { topology, config, .. } = context;
    let (claimants, others): (Vec<&ResolvedContainer>, Vec<&ResolvedContainer>) =
        containers.iter().partition(|resolved| resolved.bar_to_owning(context.mode).is_none());
    let promised = others.iter().filter(|resolved| !resolved.settings.tier.scavenges());
    let promised = promised.map(|resolved| resolved.container.request).sum();
    let mut allocator =
        Allocator::open(topology, &config.reserved_on(topology), promised, &claimants, previous);
    allocator.settle();
    allocator
}

/// The grants of [`plan`] alone.
pub fn grants(
    context: PlacementContext,
    containers: &[&ResolvedContainer],
    previous: &[Grant],
) -> Vec<Grant> {
    settle(context, containers, previous).grants()
}

/// `tenants` are in order of creation.
pub fn plan(
    context: PlacementContext,
    containers: &[&ResolvedContainer],
    previous: &[Grant],
) -> Plan {
    let PlacementContext { topology, config, scheduler_runs, .. } = context;
    let allocator = settle(context, containers, previous);
    let claims: HashMap<&str, &Claim> =
        allocator.claims.iter().map(|claim| (claim.id(), claim)).collect();
    let cpus_held = |lenders_only: bool| {
        let claims = allocator
            .claims
            .iter()
            .filter(|claim| !lenders_only || claim.resolved.settings.lend_idle);
        topology.cpus_of(&claims.flat_map(|claim| claim.cores.clone()).collect::<Vec<_>>())
    };
    let mut plan = Plan {
        reserved: config.reserved_on(topology),
        shared: topology.cpus() - &cpus_held(false),
        lent: if scheduler_runs { cpus_held(true) } else { CpuSet::default() },
        grants: allocator.grants(),
        assignments: Vec::new(),
    };
    let borrowable = &plan.shared | &plan.lent;
    let assign = |resolved: &&ResolvedContainer| {
        // Hashing every id would be a large part of a reply's time.
        let claim = match resolved.bar_to_owning(context.mode) {
            None => claims.get(resolved.container.id.as_str()).copied(),
            Some(_) => None,
        };
        assign(context, &plan, &borrowable, &allocator, resolved, claim)
    };
    plan.assignments = containers.iter().map(assign).collect();
    plan
}

fn assign(
    context: PlacementContext,
    plan: &Plan,
    borrowable: &CpuSet,
    allocator: &Allocator,
    resolved: &ResolvedContainer,
    claim: Option<&Claim>,
) -> Assignment {
    let ResolvedContainer { container, settings, .. } = resolved;
    let owned = claim.map(|claim| context.topology.cpus_of(&claim.cores)).unwrap_or_default();
    let placement = claim.map_or(Placement::Open, |claim| placement_of(allocator, claim));
    let borrows = settings.tier.scavenges() && !plan.lent.is_empty();
    let cpus = match placement {
        _ if container.has_hooked_gpu || settings.ignore => context.topology.cpus().clone(),
        Placement::Confined => owned.clone(),
        Placement::Grouped => &plan.shared | &owned,
        Placement::Open if borrows => borrowable.clone(),
        Placement::Open => plan.shared.clone(),
    };

    let demotion = claim.and_then(|claim| Demotion::of(allocator, claim));
    let grounds = Grounds {
        bar: resolved.bar_to_owning(context.mode).filter(|bar| !bar.is_empty()),
        cores: claim.map(|claim| (claim.cores.len(), allocator.firm_count(claim))),
        lends: owned.overlaps(&plan.lent),
        borrowed: (borrows && !settings.ignore).then(|| plan.lent.clone()),
    };
    Assignment { placement, owned, cpus, demotion, grounds }
}

fn placement_of(allocator: &Allocator, claim: &Claim) -> Placement {
    let ResolvedContainer { container, settings, .. } = claim.resolved;
    let core_per_cpu = container.pod.qos == Qos::Guaranteed
        && Millicores::of_cpus(claim.cores.len()) >= container.request;
    let asked = settings.placement.or(settings.fitted().and_then(Fitted::asks_for));
    let wants_confining = asked.map_or(core_per_cpu, |asked| asked == Placement::Confined);
    if claim.cores.is_empty() {
        Placement::Open
    } else if allocator.need(claim).is_met() && wants_confining && !container.has_hooked_gpu {
        Placement::Confined
    } else {
        Placement::Grouped
    }
}
