//! The roster as each other part needs it.

use super::{
    Roster,
    member::Member,
    state_file::{Saved, SavedContainer},
};
use crate::{
    api::Pools,
    config::Mode,
    daemon::arranger::Order,
    model::cpuset::CpuSet,
    monitor::PlacedContainer,
    policy::placement::{Assignment, ResolvedContainer},
    scheduler::{ContainerPolicy, Policy},
};

impl Roster {
    pub fn saved(&self) -> Saved {
        let save = |member: &Member| SavedContainer {
            id: member.id().to_owned(),
            tier: member.resolved.settings.tier,
            cpuset: member.origin,
        };
        Saved {
            containers: self.members.iter().map(save).collect(),
            grants: self.plan.grants.clone(),
            priorities: self.priorities.clone(),
            annotated: self.overrides.annotated,
        }
    }

    pub fn pools(&self) -> Pools {
        Pools::of(&self.plan)
    }

    pub fn containers(&self) -> Vec<PlacedContainer> {
        let placed = |(member, assignment): (&Member, &Assignment)| PlacedContainer {
            resolved: member.resolved.clone(),
            assignment: assignment.clone(),
            cgroup: member.cgroup.clone(),
        };
        self.pairs().map(placed).collect()
    }

    pub fn arrangements(&self) -> Vec<Order> {
        let order = |member: &Member| {
            let profile = member.resolved.settings.fitted().filter(|_| member.has_started)?.clone();
            let grant = self.plan.grants.iter().find(|grant| grant.container == member.id());
            let cores = grant.map(|grant| grant.cores.clone()).unwrap_or_default();
            Some(Order { id: member.id().into(), cgroup: member.cgroup.clone()?, profile, cores })
        };
        self.members.iter().filter_map(order).collect()
    }

    pub fn policy(&self) -> Policy {
        let container = |(member, assignment): (&Member, &Assignment)| {
            let ResolvedContainer { container, settings, near } = &member.resolved;
            ContainerPolicy {
                id: container.id.clone(),
                cgroup: member.cgroup.clone(),
                has_started: member.has_started,
                tier: settings.tier,
                request: container.request,
                pod_request: container.pod.request,
                limit: container.limit,
                owned: assignment.owned.clone(),
                near: CpuSet::union(near),
                sandboxed: settings.sandboxed,
                has_profile: settings.profile.is_some(),
                has_exclusive_threads: settings.exclusive_threads() > 0,
            }
        };
        Policy {
            topology: self.topology.clone(),
            enforce: self.has_synchronized() && self.regime.mode != Mode::Observe,
            observing: self.regime.mode == Mode::Observe,
            fallback: self.config.fallback,
            system_request: self.config.system_request,
            lent: self.plan.lent.clone(),
            reserved: self.plan.reserved.clone(),
            containers: self.pairs().map(container).collect(),
        }
    }
}
