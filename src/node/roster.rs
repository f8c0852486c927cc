//! The containers on the node, what each should have and what it was last given. No I/O.

use std::{
    collections::{HashMap, HashSet},
    mem,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{
    arranger::Order,
    audit::{Readings, Verdict},
    member::Member,
    regime::{Overrides, Regime},
    state_file::{CpusetOrigin, Saved, SavedContainer},
    trial::Lease,
};
use crate::{
    cluster::Priorities,
    config::{Config, Mode},
    cpuset::CpuSet,
    nri::{Event, Reply, Resize, Sighting},
    observe::{Pools, Subject, Trial},
    placement::{self, Assignment, Plan, Setting, Tenant},
    scheduler::{ContainerPolicy, Policy},
    topology::Topology,
    workload::{Container, ContainerId, Placement},
};

/// A creation that fails may be followed by no event at all.
const CREATION_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Roster {
    topology: Arc<Topology>,
    config: Config,
    overrides: Overrides,
    regime: Regime,
    priorities: Priorities,
    scheduler_runs: bool,
    /// Oldest first, and in step with the plan's assignments.
    members: Vec<Member>,
    plan: Plan,
    /// What an earlier process left, until the first Synchronize uses it.
    inherited: Option<Saved>,
    /// An event was lost, so only a Synchronize can say what is true.
    in_doubt: bool,
    repairs: u64,
}

impl Roster {
    pub fn new(
        topology: Arc<Topology>,
        config: Config,
        scheduler_runs: bool,
        saved: Saved,
    ) -> Self {
        let mut roster = Self {
            topology,
            overrides: Overrides { annotated: saved.annotated, ..Overrides::default() },
            regime: Regime::decide(config.mode, Overrides::default(), None),
            priorities: saved.priorities.clone(),
            config,
            scheduler_runs,
            members: Vec::new(),
            plan: Plan::default(),
            inherited: Some(saved),
            in_doubt: false,
            repairs: 0,
        };
        roster.replan();
        roster
    }

    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn regime(&self) -> &Regime {
        &self.regime
    }

    pub fn overrule(&mut self, change: impl FnOnce(&mut Overrides)) {
        let before = self.overrides;
        change(&mut self.overrides);
        if self.overrides != before {
            self.replan();
        }
    }

    /// A pod that was deleted by force keeps its tier for as long as it runs.
    pub fn set_priorities(&mut self, mut priorities: Priorities) {
        let mut changed = false;
        for member in &mut self.members {
            let pod = &mut member.tenant.container.pod;
            match priorities.get(&pod.uid) {
                Some(priority) if *priority != pod.priority => {
                    pod.priority = priority.clone();
                    member.reconsider(&self.config, &self.topology);
                    changed = true;
                }
                Some(_) => {}
                None => priorities.extend(self.priorities.remove_entry(&pod.uid)),
            }
        }
        self.priorities = priorities;
        if changed {
            self.replan();
        }
    }

    pub fn has_synchronized(&self) -> bool {
        self.inherited.is_none()
    }

    pub fn set_config(&mut self, config: Config) {
        self.config = config;
        self.reconsider();
    }

    pub fn set_topology(&mut self, topology: Arc<Topology>) {
        self.topology = topology;
        self.reconsider();
    }

    fn reconsider(&mut self) {
        for member in &mut self.members {
            member.reconsider(&self.config, &self.topology);
        }
        self.replan();
    }

    pub fn try_profile(&mut self, trial: &Trial, now: Instant) -> Result<(), String> {
        if self.regime.mode == Mode::Observe {
            return Err("no profile has any effect in mode observe".into());
        }
        let index = self.position(&trial.container).ok_or("the container has gone")?;
        let member = &mut self.members[index];
        member.lease = Lease::after(member.lease.as_ref(), trial, now)?;
        member.reconsider(&self.config, &self.topology);
        self.replan();
        Ok(())
    }

    /// Whether any had run out.
    pub fn end_lapsed_trials(&mut self, now: Instant) -> bool {
        let leases = self.members.iter_mut().map(|member| &mut member.lease);
        let lapsed =
            leases.filter_map(|lease| lease.take_if(|lease| lease.has_run_out(now))).count() > 0;
        if lapsed {
            self.reconsider();
        }
        lapsed
    }

    pub fn set_scheduler_runs(&mut self, runs: bool) {
        if mem::replace(&mut self.scheduler_runs, runs) != runs {
            self.replan();
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Reply {
        match event {
            Event::Connected { .. } | Event::Disconnected { .. } => {}
            Event::Missed => self.in_doubt = true,
            Event::Synchronize(listed) => return self.synchronize(listed),
            Event::Create(sighting) => return self.create(sighting, now),
            Event::Update(sighting, resize) => return self.update(sighting, resize),
            Event::Created(sighting) => self.confirm(sighting),
            Event::Starting(sighting) => self.confirm(Sighting { has_started: true, ..sighting }),
            Event::Updated(sighting) => self.confirm_update(&sighting),
            Event::Started(sighting, actual) => self.confirm_start(sighting, actual),
            Event::Remove(id) => self.remove(|member| member.id() == id),
            Event::RemovePod(id) => self.remove(|member| member.tenant.container.pod.id == id),
            Event::Stop(id) => {
                self.remove(|member| member.id() == id);
                return self.reply();
            }
        }
        Reply::default()
    }

    /// Whether there is something that no coming event is sure to put right.
    pub fn needs_sync(&self, now: Instant) -> bool {
        let abandoned = |member: &Member| {
            member.announced.is_some_and(|at| now.duration_since(at) > CREATION_TIMEOUT)
        };
        self.in_doubt
            || self.pairs().any(|(member, assignment)| {
                abandoned(member)
                    || member.update_due(assignment, &self.regime, self.topology.cpus()).is_some()
            })
    }

    fn setting(&self) -> Setting<'_> {
        Setting {
            topology: &self.topology,
            config: &self.config,
            mode: self.regime.mode,
            scheduler_runs: self.scheduler_runs,
        }
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&Member, &Assignment)> {
        self.members.iter().zip(&self.plan.assignments)
    }

    fn position(&self, id: &str) -> Option<usize> {
        self.members.iter().position(|member| member.id() == id)
    }

    fn new_member(&self, mut sighting: Sighting, origin: CpusetOrigin) -> Member {
        let pod = &mut sighting.container.pod;
        pod.priority = self.priorities.get(&pod.uid).cloned().unwrap_or_default();
        Member::new(sighting, origin, &self.config, &self.topology)
    }

    fn admit(&mut self, sighting: Sighting, origin: CpusetOrigin) -> &mut Member {
        let index = self.members.len();
        self.members.push(self.new_member(sighting, origin));
        &mut self.members[index]
    }

    fn replan(&mut self) {
        let rival = self.members.iter().find(|member| member.has_rival());
        let regime = Regime::decide(
            self.config.mode,
            self.overrides,
            rival.map(|member| member.tenant.container.to_string()),
        );
        match (regime.mode, regime.reason.as_str()) {
            _ if (regime.mode, regime.safe) == (self.regime.mode, self.regime.safe) => {}
            (mode, "") => info!("the mode is {mode}"),
            (mode, reason) => warn!("the mode is {mode}: {reason}"),
        }
        self.regime = regime;
        let tenants: Vec<_> = self.members.iter().map(|member| &member.tenant).collect();
        self.plan = placement::plan(self.setting(), &tenants, &self.plan.grants);
        for (member, assignment) in self.members.iter_mut().zip(&self.plan.assignments) {
            member.log_if_changed(assignment);
        }
    }

    /// Every update that is due, which from here on counts as applied.
    fn reply(&mut self) -> Reply {
        let mut reply = Reply::default();
        for (member, assignment) in self.members.iter_mut().zip(&self.plan.assignments) {
            if let Some(cpus) = member.update_due(assignment, &self.regime, self.topology.cpus()) {
                member.give(cpus, &self.regime);
                reply.updates.push((member.id().to_owned(), cpus.clone()));
            }
            member.adopt(&self.regime);
        }
        reply
    }

    fn synchronize(&mut self, mut listed: Vec<Sighting>) -> Reply {
        let known = self.inherited.take().unwrap_or_else(|| self.saved());
        let ages: HashMap<&str, usize> = known
            .containers
            .iter()
            .enumerate()
            .map(|(age, saved)| (saved.id.as_str(), age))
            .collect();
        let age = |sighting: &Sighting| ages.get(sighting.container.id.as_str()).copied();
        listed.sort_by_key(|sighting| age(sighting).unwrap_or(usize::MAX));

        let mut before: HashMap<String, Member> =
            self.members.drain(..).map(|member| (member.id().to_owned(), member)).collect();
        let mut seen = HashSet::new();
        listed.retain(|sighting| seen.insert(sighting.container.id.clone()));
        for sighting in listed {
            let origin =
                age(&sighting).map_or(CpusetOrigin::Unmanaged, |age| known.containers[age].cpuset);
            let mut member = self.new_member(sighting, origin);
            if let Some(earlier) = before.remove(member.id()) {
                member.last_logged = earlier.last_logged;
                member.has_started |= earlier.has_started;
                if earlier.lagging {
                    (member.applied, member.lagging) = (earlier.applied, true);
                }
                (member.lease, member.history) = (earlier.lease, earlier.history);
                if let Some(lease) = &member.lease {
                    lease.apply(&mut member.tenant, &self.topology);
                }
            }
            self.members.push(member);
        }
        let running: Vec<_> =
            self.members.iter().map(|member| (&member.tenant, &member.applied)).collect();
        self.plan.grants = placement::reveal(self.setting(), &running, &known.grants);
        self.in_doubt = false;
        self.replan();
        self.reply()
    }

    fn create(&mut self, sighting: Sighting, now: Instant) -> Reply {
        // A retry replaces a creation that never came about.
        let new = &sighting.container;
        self.members.retain(|member| {
            let old = &member.tenant.container;
            old.id != new.id
                && !(member.announced.is_some() && old.pod.id == new.pod.id && old.name == new.name)
        });
        let origin =
            if sighting.cpus.is_empty() { CpusetOrigin::Unmanaged } else { CpusetOrigin::Foreign };
        self.admit(sighting, origin).announced = Some(now);
        self.replan();

        let index = self.members.len() - 1;
        let assignment = &self.plan.assignments[index];
        let cpus =
            self.members[index].wanted(assignment, &self.regime, self.topology.cpus()).cloned();
        let binds = self.config.bind_memory && assignment.placement == Placement::Confined;
        let mems = cpus.as_ref().filter(|_| binds).map(|cpus| self.topology.memory_for(cpus));
        let env = match self.regime.mode {
            Mode::Observe => Vec::new(),
            _ => self.members[index].tenant.variables_to_set(assignment),
        };
        if let Some(cpus) = &cpus {
            self.members[index].give(cpus, &self.regime);
        }
        Reply { cpus, mems, env, ..self.reply() }
    }

    /// Also adopts a container that was created while nobody was listening.
    fn confirm(&mut self, sighting: Sighting) {
        let Some(index) = self.position(&sighting.container.id) else {
            // Or this event is late, and the container has gone.
            self.in_doubt = true;
            self.admit(sighting, CpusetOrigin::Unmanaged);
            return self.replan();
        };
        let member = &mut self.members[index];
        member.announced = None;
        member.has_started |= sighting.has_started;
        member.cgroup = sighting.cgroup.or(member.cgroup.take());
    }

    /// An update that comes between a task's creation and its start reaches only the spec.
    fn confirm_start(&mut self, sighting: Sighting, actual: Option<CpuSet>) {
        let id = sighting.container.id.clone();
        // Its exit can be reported before its start is, so an unknown one may be gone already.
        let Some(index) = self.position(&id) else {
            self.in_doubt = true;
            return;
        };
        self.confirm(sighting);
        let member = &mut self.members[index];
        member.history.was_seen |= actual.is_some();
        if let Some(actual) =
            actual.filter(|actual| !actual.is_empty() && *actual != member.applied)
        {
            member.applied = actual;
            member.lagging = true;
        }
    }

    fn update(&mut self, sighting: Sighting, resize: Resize) -> Reply {
        let Some(index) = self.position(&sighting.container.id) else {
            // It has probably stopped; if not, a Synchronize will show it with its new size.
            self.in_doubt = true;
            return self.reply();
        };
        let member = &mut self.members[index];
        let container = &mut member.tenant.container;
        container.request = resize.request.unwrap_or(container.request);
        container.limit = resize.limit.unwrap_or(container.limit);
        // A runtime may fill in the cpuset that the container has.
        if let Some(cpus) =
            resize.cpus.filter(|cpus| *cpus != member.applied && *cpus != sighting.cpus)
        {
            (member.applied, member.origin) = (cpus, CpusetOrigin::Foreign);
        }
        member.reconsider(&self.config, &self.topology);
        self.replan();
        self.reply()
    }

    /// Another plugin may have changed the resize on its way.
    fn confirm_update(&mut self, sighting: &Sighting) {
        let now = &sighting.container;
        let differs = |known: &Container| (known.request, known.limit) != (now.request, now.limit);
        self.in_doubt |= self
            .position(&now.id)
            .is_some_and(|index| differs(&self.members[index].tenant.container));
    }

    fn remove(&mut self, gone: impl Fn(&Member) -> bool) {
        let before = self.members.len();
        self.members.retain(|member| !gone(member));
        if self.members.len() != before {
            self.replan();
        }
    }

    pub fn to_audit(&self) -> Vec<(ContainerId, PathBuf)> {
        let started = self.members.iter().filter(|member| member.has_started);
        started
            .filter_map(|member| Some((member.id().to_owned(), member.cgroup.clone()?)))
            .collect()
    }

    /// Whether anything was wrong.
    pub fn audit(&mut self, readings: Readings) -> bool {
        let (mut readings, before): (HashMap<_, _>, _) =
            (readings.into_iter().collect(), self.repairs);
        let all = self.topology.cpus();
        let or_all = |cpus: &CpuSet| if cpus.is_empty() { all } else { cpus }.clone();
        self.members.retain_mut(|member| {
            let Some(found) = readings.remove(member.id()) else { return true };
            let is_ours =
                member.is_managed(&self.regime) && !member.tenant.container.has_hooked_gpu;
            let expected = is_ours.then(|| or_all(&member.applied));
            let verdict = member.history.judge(expected.as_ref(), found.as_ref().map(or_all));
            match &verdict {
                Verdict::Fine => return true,
                Verdict::Vanished => {
                    warn!("{}: it has gone without an event", member.tenant.container)
                }
                Verdict::Drifted(cpus) => {
                    warn!(
                        "{}: its cpuset is {cpus}, not {}; setting it again",
                        member.tenant.container, member.applied
                    );
                    (member.applied, member.lagging) = (cpus.clone(), true);
                }
            }
            self.repairs += 1;
            verdict != Verdict::Vanished
        });
        if self.repairs > before {
            self.replan();
        }
        self.repairs > before
    }

    pub fn repairs(&self) -> u64 {
        self.repairs
    }

    /// A container whose cpuset something keeps changing back.
    pub fn contested(&self) -> Option<&Container> {
        self.members
            .iter()
            .find(|member| member.history.is_contested())
            .map(|member| &member.tenant.container)
    }

    pub fn saved(&self) -> Saved {
        let save = |member: &Member| SavedContainer {
            id: member.id().to_owned(),
            tier: member.tenant.treatment.tier,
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

    pub fn subjects(&self) -> Vec<Subject> {
        let subject = |(member, assignment): (&Member, &Assignment)| Subject {
            tenant: member.tenant.clone(),
            assignment: assignment.clone(),
            cgroup: member.cgroup.clone(),
        };
        self.pairs().map(subject).collect()
    }

    pub fn arrangements(&self) -> Vec<Order> {
        let order = |member: &Member| {
            let profile = member.tenant.treatment.fitted().filter(|_| member.has_started)?.clone();
            let grant = self.plan.grants.iter().find(|grant| grant.container == member.id());
            let cores = grant.map(|grant| grant.cores.clone()).unwrap_or_default();
            Some(Order { id: member.id().into(), cgroup: member.cgroup.clone()?, profile, cores })
        };
        self.members.iter().filter_map(order).collect()
    }

    pub fn policy(&self) -> Policy {
        let container = |(member, assignment): (&Member, &Assignment)| {
            let Tenant { container, treatment, near } = &member.tenant;
            ContainerPolicy {
                id: container.id.clone(),
                cgroup: member.cgroup.clone(),
                has_started: member.has_started,
                tier: treatment.tier,
                request: container.request,
                pod_request: container.pod.request,
                limit: container.limit,
                owned: assignment.owned.clone(),
                near: CpuSet::union(near),
                sandboxed: treatment.sandboxed,
                has_profile: treatment.profile.is_some(),
                has_exclusive_threads: treatment.exclusive_threads() > 0,
            }
        };
        Policy {
            topology: self.topology.clone(),
            enforce: self.has_synchronized() && self.regime.mode != Mode::Observe,
            observing: self.regime.mode == Mode::Observe,
            fallback: self.config.fallback,
            system_request: self.config.system_request,
            lent: self.plan.lent.clone(),
            containers: self.pairs().map(container).collect(),
        }
    }
}

#[cfg(test)]
#[path = "roster_tests.rs"]
mod tests;
