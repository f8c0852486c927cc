//! A runtime for tests. It applies replies as a real one does, refuses those that one would, and
//! has a real one's faults on request.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Instant,
};

use super::{Roster, state_file::Saved};
use crate::{
    config::Config,
    model::{
        container::{Container, ContainerId},
        cpuset::CpuSet,
        millicores::Millicores,
        topology::Topology,
    },
    nri::{Event, Reply, Resize, RuntimeContainer},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Trouble {
    #[default]
    None,
    /// Events do not reach the plugin, until it synchronizes again.
    Disconnected,
    /// The plugin answers, but too late to be heard, and is dropped.
    LateReply,
    UpdatesFail,
    UpdatesReachOnlySpecs,
}

pub struct Runtime {
    pub roster: Roster,
    /// With the cpusets in their specs.
    pub containers: Vec<RuntimeContainer>,
    /// Where a cgroup has another cpuset than its spec.
    pub drifted: HashMap<ContainerId, CpuSet>,
    /// Those whose spec the plugin cannot know: it wrote the cgroup, or an update failed.
    unsure: HashSet<ContainerId>,
    pub trouble: Trouble,
    /// The plugin may be behind, so a useless update is no fault of its own.
    pub in_disorder: bool,
    pub now: Instant,
}

impl Runtime {
    pub fn new(topology: Topology) -> Self {
        let mut runtime = Self {
            roster: Roster::new(topology.into(), Config::default(), true, Saved::default()),
            containers: Vec::new(),
            drifted: HashMap::new(),
            unsure: HashSet::new(),
            trouble: Trouble::None,
            in_disorder: false,
            now: Instant::now(),
        };
        runtime.synchronize();
        runtime
    }

    pub fn send(&mut self, event: Event) -> Reply {
        if self.trouble == Trouble::Disconnected {
            return Reply::default();
        }
        let reply = self.roster.handle(event, self.now);
        assert!(reply.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty()));
        if self.trouble == Trouble::LateReply {
            self.trouble = Trouble::Disconnected;
            return Reply::default();
        }
        let mut listed = HashSet::new();
        for (id, cpus) in &reply.updates {
            assert!(listed.insert(id), "{id} is listed twice");
            assert!(!cpus.is_empty() && cpus.is_subset(self.roster.topology().cpus()));
            let Some(target) =
                self.containers.iter_mut().find(|sighting| sighting.container.id == *id)
            else {
                assert!(self.in_disorder, "an update for no container");
                continue;
            };
            let is_needed = *cpus != target.cpus || self.unsure.remove(id);
            assert!(self.in_disorder || is_needed, "an update of {id} changes nothing");
            assert!(!target.container.has_hooked_gpu, "{id} would lose its GPU");
            match self.trouble {
                Trouble::UpdatesFail => {
                    self.unsure.insert(id.clone());
                    continue;
                }
                Trouble::UpdatesReachOnlySpecs => {
                    self.drifted.entry(id.clone()).or_insert(target.cpus.clone());
                }
                _ => drop(self.drifted.remove(id)),
            }
            target.cpus = cpus.clone();
        }
        reply
    }

    pub fn create(&mut self, container: Container) {
        let mut sighting = RuntimeContainer {
            container,
            cgroup: Some("pod/a".into()),
            ..RuntimeContainer::default()
        };
        sighting.cpus = self.send(Event::Create(sighting.clone())).cpus.unwrap_or_default();
        self.containers.push(RuntimeContainer { has_started: true, ..sighting.clone() });
        self.send(Event::Created(sighting.clone()));
        self.send(Event::Starting(sighting.clone()));
        self.send(Event::Started(RuntimeContainer {
            actual: Some(sighting.cpus.clone()),
            ..sighting
        }));
    }

    pub fn stop(&mut self, index: usize) {
        let id = self.containers.remove(index).container.id;
        self.send(Event::Stop(id));
    }

    pub fn resize(&mut self, index: usize, request: Millicores) {
        let resize = Resize { request: Some(request), ..Resize::default() };
        self.send(Event::Update(self.containers[index].clone(), resize));
        self.containers[index].container.request = request;
        self.send(Event::Updated(self.containers[index].clone()));
    }

    pub fn synchronize(&mut self) -> Reply {
        if matches!(self.trouble, Trouble::Disconnected | Trouble::LateReply) {
            self.trouble = Trouble::None;
        }
        let read = |sighting| RuntimeContainer {
            actual: Some(self.actual(sighting).clone()),
            ..sighting.clone()
        };
        self.send(Event::Synchronize(self.containers.iter().map(read).collect()))
    }

    pub fn restart_plugin(&mut self, saved: Saved) -> Reply {
        self.roster = Roster::new(self.roster.topology().clone(), Config::default(), true, saved);
        self.synchronize()
    }

    pub fn actual<'a>(&'a self, sighting: &'a RuntimeContainer) -> &'a CpuSet {
        self.drifted.get(&sighting.container.id).unwrap_or(&sighting.cpus)
    }

    pub fn audit(&mut self) {
        let read = |(id, _): (ContainerId, _)| {
            let found = self.containers.iter().find(|sighting| sighting.container.id == id);
            (id, found.map(|sighting| self.actual(sighting).clone()))
        };
        let readings = self.roster.to_audit().into_iter().map(read).collect();
        self.roster.audit(readings);
    }

    /// Lets the plugin write the cgroups that are due.
    pub fn write_cgroups(&mut self) {
        let mut writes = self.roster.backlog(self.now).writes;
        let exists = |id: &str| self.containers.iter().any(|sighting| sighting.container.id == id);
        writes.retain(|write| exists(&write.container));
        for write in &writes {
            self.drifted.insert(write.container.clone(), write.cpus.clone());
            self.unsure.insert(write.container.clone());
        }
        self.roster.note_written(writes);
    }

    pub fn cpusets(&self) -> Vec<String> {
        self.containers.iter().map(|sighting| self.actual(sighting).to_string()).collect()
    }

    /// By the pod's name.
    pub fn owned(&self) -> BTreeMap<String, CpuSet> {
        let owned = self.roster.pairs().map(|(member, given)| {
            (member.resolved.container.pod.name.clone(), given.owned.clone())
        });
        owned.collect()
    }
}
