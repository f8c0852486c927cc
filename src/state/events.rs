//! What each of the runtime's events does to the roster, and the reply that it gets.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use super::{Roster, member::Member, state_file::CpusetOrigin};
use crate::{
    config::Mode,
    model::container::{Container, ContainerId, Placement},
    nri::{Event, Reply, Resize, RuntimeContainer},
    policy::placement,
};

const REMEMBERED_DEPARTURES: usize = 256;

impl Roster {
    pub fn handle(&mut self, event: Event, now: Instant) -> Reply {
        match event {
            Event::Connected { .. } | Event::Disconnected { .. } => {}
            Event::Missed => self.in_doubt = true,
            Event::Synchronize(listed) => return self.synchronize(listed),
            Event::Create(sighting) => return self.create(sighting, now),
            Event::Update(sighting, resize) => return self.update(sighting, resize),
            Event::Created(sighting) => self.confirm(sighting),
            Event::Starting(sighting) => {
                self.confirm(RuntimeContainer { has_started: true, ..sighting })
            }
            Event::Updated(sighting) => self.confirm_update(&sighting),
            Event::Started(sighting) => self.confirm_start(sighting),
            Event::Remove(id) => self.remove(|member| member.id() == id),
            Event::RemovePod(id) => self.remove(|member| member.resolved.container.pod.id == id),
            Event::Stop(id) => {
                self.remove(|member| member.id() == id);
                return self.reply();
            }
        }
        Reply::default()
    }

    fn new_member(&self, mut sighting: RuntimeContainer, origin: CpusetOrigin) -> Member {
        let pod = &mut sighting.container.pod;
        pod.priority = self.priorities.get(&pod.uid).cloned().unwrap_or_default();
        Member::new(sighting, origin, &self.config, &self.topology)
    }

    fn admit(&mut self, sighting: RuntimeContainer, origin: CpusetOrigin) -> &mut Member {
        let index = self.members.len();
        self.members.push(self.new_member(sighting, origin));
        &mut self.members[index]
    }

    /// Every update that is due, which from here on counts as applied.
    fn reply(&mut self) -> Reply {
        let mut reply = Reply::default();
        for (member, assignment) in self.members.iter_mut().zip(&self.plan.assignments) {
            if let Some(cpus) = member.update_due(assignment, &self.regime, self.topology.cpus()) {
                member.give(cpus, &self.regime);
                reply.updates.push((member.id().to_owned(), cpus.clone()));
            }
        }
        reply
    }

    fn synchronize(&mut self, mut listed: Vec<RuntimeContainer>) -> Reply {
        let known = self.inherited.take().unwrap_or_else(|| self.saved());
        let ages: HashMap<&str, usize> = known
            .containers
            .iter()
            .enumerate()
            .map(|(age, saved)| (saved.id.as_str(), age))
            .collect();
        let age = |sighting: &RuntimeContainer| ages.get(sighting.container.id.as_str()).copied();
        listed.sort_by_key(|sighting| age(sighting).unwrap_or(usize::MAX));

        let mut before: HashMap<String, Member> =
            self.members.drain(..).map(|member| (member.id().to_owned(), member)).collect();
        let mut seen = HashSet::new();
        listed.retain(|sighting| seen.insert(sighting.container.id.clone()));
        for mut sighting in listed {
            let actual = sighting.actual.take();
            let origin =
                age(&sighting).map_or(CpusetOrigin::Unmanaged, |age| known.containers[age].cpuset);
            let mut member = self.new_member(sighting, origin);
            if let Some(earlier) = before.remove(member.id()) {
                member.last_logged = earlier.last_logged;
                member.has_started |= earlier.has_started;
                if earlier.astray && earlier.applied != member.applied {
                    (member.applied, member.astray) = (earlier.applied, true);
                }
                (member.lease, member.history) = (earlier.lease, earlier.history);
                if let Some(lease) = &member.lease {
                    lease.apply(&mut member.resolved, &self.topology);
                }
            }
            member.note_actual(actual);
            self.members.push(member);
        }
        let running: Vec<_> =
            self.members.iter().map(|member| (&member.resolved, &member.applied)).collect();
        self.plan.grants = placement::recover(self.setting(), &running, &known.grants);
        self.in_doubt = false;
        self.replan();
        self.reply()
    }

    fn create(&mut self, sighting: RuntimeContainer, now: Instant) -> Reply {
        // A retry replaces a creation that never came about.
        let new = &sighting.container;
        self.members.retain(|member| {
            let old = &member.resolved.container;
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
            _ => self.members[index].resolved.variables_to_set(assignment),
        };
        if let Some(cpus) = &cpus {
            self.members[index].give(cpus, &self.regime);
        }
        Reply { cpus, mems, env, ..self.reply() }
    }

    /// Also adopts a container that was created while nobody was listening.
    fn confirm(&mut self, sighting: RuntimeContainer) {
        let Some(index) = self.position(&sighting.container.id) else {
            if self.note_stranger(&sighting.container.id) {
                self.admit(sighting, CpusetOrigin::Unmanaged);
                self.replan();
            }
            return;
        };
        let member = &mut self.members[index];
        member.announced = None;
        member.has_started |= sighting.has_started;
        member.cgroup = sighting.cgroup.or(member.cgroup.take());
    }

    /// An update that comes between a task's creation and its start reaches only the spec.
    fn confirm_start(&mut self, mut sighting: RuntimeContainer) {
        let (id, actual) = (sighting.container.id.clone(), sighting.actual.take());
        // Its exit can be reported before its start is, so an unknown one may be gone already.
        let Some(index) = self.position(&id) else {
            self.note_stranger(&id);
            return;
        };
        self.confirm(sighting);
        let member = &mut self.members[index];
        member.history.note_start(actual.as_ref());
        member.note_actual(actual);
    }

    fn update(&mut self, sighting: RuntimeContainer, resize: Resize) -> Reply {
        let Some(index) = self.position(&sighting.container.id) else {
            // It has probably stopped; if not, a Synchronize will show it with its new size.
            self.note_stranger(&sighting.container.id);
            return self.reply();
        };
        let member = &mut self.members[index];
        let container = &mut member.resolved.container;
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
    fn confirm_update(&mut self, sighting: &RuntimeContainer) {
        let now = &sighting.container;
        let differs = |known: &Container| (known.request, known.limit) != (now.request, now.limit);
        self.in_doubt |= self
            .position(&now.id)
            .is_some_and(|index| differs(&self.members[index].resolved.container));
    }

    /// An event named no member. Says whether that container may still exist.
    fn note_stranger(&mut self, id: &ContainerId) -> bool {
        let may_exist = !self.departed.contains(id);
        self.in_doubt |= may_exist;
        may_exist
    }

    fn remove(&mut self, gone: impl Fn(&Member) -> bool) {
        let before = self.members.len();
        let removed = self.members.extract_if(.., |member| gone(member));
        self.departed.extend(removed.map(|member| member.resolved.container.id));
        self.departed.drain(..self.departed.len().saturating_sub(REMEMBERED_DEPARTURES));
        if self.members.len() != before {
            self.replan();
        }
    }
}
