//! Who gets which CPUs. Pure: the same inputs give the same plan. docs/placement.md has the rules.

mod choose;
mod ledger;
mod reveal;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use reveal::reveal;
use serde::{Deserialize, Serialize};

use self::ledger::{Claim, Ledger};
use crate::{
    config::{Config, Mode},
    cpuset::CpuSet,
    millicores::Millicores,
    text::count,
    topology::Topology,
    workload::{Container, ContainerId, Placement, Qos, Tier, Treatment},
};

/// A container with its settings decided.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub container: Container,
    pub treatment: Treatment,
}

impl Tenant {
    pub fn new(container: Container, config: &Config) -> Self {
        Self { treatment: Treatment::of(&container, config), container }
    }

    /// Why it gets no cores of its own, unless it does.
    fn bar_to_owning(&self, config: &Config) -> Option<&'static str> {
        if self.treatment.ignore {
            Some("its cpuset is left alone")
        } else if self.treatment.tier != Tier::Critical {
            Some("")
        } else if config.mode == Mode::Tiers {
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
    pub reason: String,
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
    /// Only the scheduler can take a lent core back.
    pub scheduler_runs: bool,
}

fn settle<'a>(setting: Setting<'a>, tenants: &[&'a Tenant], previous: &[Grant]) -> Ledger<'a> {
    let Setting { topology, config, .. } = setting;
    let (claimants, others): (Vec<&Tenant>, Vec<&Tenant>) =
        tenants.iter().partition(|tenant| tenant.bar_to_owning(config).is_none());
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
    let Setting { topology, config, scheduler_runs } = setting;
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
    let assign = |tenant: &&Tenant| {
        assign(setting, &plan, &ledger, tenant, claims.get(tenant.container.id.as_str()).copied())
    };
    plan.assignments = tenants.iter().map(assign).collect();
    plan
}

fn assign(
    setting: Setting,
    plan: &Plan,
    ledger: &Ledger,
    tenant: &Tenant,
    claim: Option<&Claim>,
) -> Assignment {
    let Tenant { container, treatment } = tenant;
    let owned = claim.map(|claim| setting.topology.cpus_of(&claim.cores)).unwrap_or_default();
    let placement = claim.map_or(Placement::Open, |claim| placement_of(claim, &owned));
    let borrows = treatment.tier.scavenges() && !plan.lent.is_empty();
    let cpus = match placement {
        _ if container.has_hooked_gpu || treatment.ignore => setting.topology.cpus().clone(),
        Placement::Confined => owned.clone(),
        Placement::Open if borrows => &plan.shared | &plan.lent,
        Placement::Grouped | Placement::Open => &plan.shared | &owned,
    };

    let mut reasons = vec![format!("{} {}", treatment.tier, treatment.tier_source)];
    reasons.extend(
        tenant.bar_to_owning(setting.config).filter(|bar| !bar.is_empty()).map(String::from),
    );
    reasons.extend(claim.map(|claim| explain_claim(ledger, claim)));
    if treatment.placement.is_some_and(|asked| asked != placement) {
        reasons.push(format!("{placement}, not the placement that it asked for"));
    }
    if owned.overlaps(&plan.lent) {
        reasons.push("lends its cores while they are idle".into());
    }
    if container.has_hooked_gpu {
        reasons.push("an update could take away its GPU (NVIDIA's legacy hook), so it keeps all CPUs and only the scheduler's fence places it".into());
    } else if borrows && !treatment.ignore {
        reasons.push(format!("may borrow CPUs {}", plan.lent));
    }
    reasons.extend(treatment.complaints.iter().cloned());
    Assignment { placement, owned, cpus, reason: reasons.join("; ") }
}

fn placement_of(claim: &Claim, owned: &CpuSet) -> Placement {
    let Tenant { container, treatment } = claim.tenant;
    let whole = Millicores::of_cpus(owned.len()) >= container.request;
    let core_per_cpu = container.pod.qos == Qos::Guaranteed
        && Millicores::of_cpus(claim.cores.len()) >= container.request;
    let wants_confining =
        treatment.placement.map_or(core_per_cpu, |asked| asked == Placement::Confined);
    if owned.is_empty() {
        Placement::Open
    } else if whole && wants_confining && !container.has_hooked_gpu {
        Placement::Confined
    } else {
        Placement::Grouped
    }
}

fn explain_claim(ledger: &Ledger, claim: &Claim) -> String {
    let (request, held) = (claim.tenant.container.request, claim.cores.len());
    let soft = held - ledger.firm_count(claim);
    let (missing, cpus) = (ledger.uncovered(claim), ledger.width(&claim.cores));
    if missing == Millicores::ZERO {
        let soft = if soft > 0 { format!(", {soft} soft") } else { String::new() };
        return format!("owns {}{soft} for a request of {request}", count(held, "core"));
    }

    let mut fixes = Vec::new();
    let next = ledger.next_core(claim);
    if let Some(next) = next {
        fixes.push(format!("cpu: {} (threads: {})", cpus + ledger.width(&[next]), held + 1));
    }
    if held > 0 {
        fixes.push(format!("cpu: {cpus} (threads: {held})"));
    }
    let cause = if next.is_some() {
        "the shared pool needs the next one for other requests"
    } else {
        "no other core can be owned"
    };
    let fix = match fixes.is_empty() {
        true => "no cpu or threads value gives a firm grant until a core is freed".to_owned(),
        false => format!("a firm grant takes {}", fixes.join(" or ")),
    };
    format!("demoted to {} for a request of {request}: {cause}; {fix}", count(held, "core"))
}
