//! The containers on the node, what each should have and what it was last given. No I/O.

pub mod audit;
mod events;
pub mod member;
#[cfg(test)]
mod model_runtime;
pub mod regime;
#[cfg(test)]
mod simulation;
pub mod state_file;
#[cfg(test)]
mod tests;
pub mod trial;
mod views;

use std::{
    collections::{HashMap, VecDeque},
    mem,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use self::{
    audit::{Readings, Verdict},
    member::Member,
    regime::{Overrides, Regime},
    state_file::Saved,
    trial::Lease,
};
use crate::{
    config::{Config, Mode},
    daemon::courier::{Backlog, Write},
    kube::Priorities,
    model::{
        container::{Container, ContainerId},
        cpuset::CpuSet,
        topology::Topology,
    },
    monitor::Trial,
    policy::placement::{self, Assignment, PlacementContext, Plan},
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
    /// The last that stopped, whose late events mean nothing.
    departed: VecDeque<ContainerId>,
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
            departed: VecDeque::new(),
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
            let pod = &mut member.resolved.container.pod;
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

    fn updates_due(&self) -> impl Iterator<Item = (&Member, &CpuSet)> {
        self.pairs().filter_map(|(member, assignment)| {
            Some((member, member.update_due(assignment, &self.regime, self.topology.cpus())?))
        })
    }

    fn has_doubts(&self, now: Instant) -> bool {
        let mut announced = self.members.iter().filter_map(|member| member.announced);
        self.in_doubt || announced.any(|at| now.duration_since(at) > CREATION_TIMEOUT)
    }

    /// Whether a Synchronize would change anything.
    pub fn needs_sync(&self, now: Instant) -> bool {
        self.has_doubts(now) || self.updates_due().next().is_some()
    }

    /// For a plugin that may write cgroups. A container has none until it starts.
    pub fn backlog(&self, now: Instant) -> Backlog {
        let mut backlog = Backlog { writes: Vec::new(), needs_sync: self.has_doubts(now) };
        for (member, cpus) in self.updates_due() {
            match &member.cgroup {
                _ if !member.has_started || member.has(cpus, self.topology.cpus()) => {}
                None => backlog.needs_sync = true,
                Some(cgroup) => backlog.writes.push(Write {
                    container: member.id().to_owned(),
                    cgroup: cgroup.clone(),
                    cpus: cpus.clone(),
                }),
            }
        }
        backlog
    }

    /// A reply may have overtaken a write. The write counts as the later, so any harm is mended.
    pub fn note_written(&mut self, written: Vec<Write>) {
        let mut written: HashMap<_, _> =
            written.into_iter().map(|write| (write.container, write.cpus)).collect();
        for member in &mut self.members {
            if let Some(cpus) = written.remove(member.id()) {
                (member.applied, member.astray) = (cpus, true);
            }
        }
    }

    fn setting(&self) -> PlacementContext<'_> {
        PlacementContext {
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

    fn replan(&mut self) {
        let rival = self.members.iter().find(|member| member.has_rival());
        let regime = Regime::decide(
            self.config.mode,
            self.overrides,
            rival.map(|member| member.resolved.container.to_string()),
        );
        match (regime.mode, regime.reason.as_str()) {
            _ if (regime.mode, regime.safe) == (self.regime.mode, self.regime.safe) => {}
            (mode, "") => info!("the mode is {mode}"),
            (mode, reason) => warn!("the mode is {mode}: {reason}"),
        }
        self.regime = regime;
        let containers: Vec<_> = self.members.iter().map(|member| &member.resolved).collect();
        self.plan = placement::plan(self.setting(), &containers, &self.plan.grants);
        for (member, assignment) in self.members.iter_mut().zip(&self.plan.assignments) {
            member.adopt(&self.regime);
            member.log_if_changed(assignment);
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
                member.is_managed(&self.regime) && !member.resolved.container.has_hooked_gpu;
            let expected = is_ours.then(|| or_all(&member.applied));
            let verdict = member.history.judge(expected.as_ref(), found.as_ref().map(or_all));
            match &verdict {
                Verdict::Fine => return true,
                Verdict::Vanished => {
                    warn!("{}: it has gone without an event", member.resolved.container)
                }
                Verdict::Drifted(cpus) => {
                    warn!(
                        "{}: its cpuset is {cpus}, not {}; setting it again",
                        member.resolved.container, member.applied
                    );
                    (member.applied, member.astray) = (cpus.clone(), true);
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
            .map(|member| &member.resolved.container)
    }
}
