//! Deciding which of a container's threads get which role from its profile.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use crate::{
    config::profile::{AppliedProfile, Class},
    model::{container::ContainerId, cpuset::CpuSet, thread::Tid},
};

/// A thread that wants less than this share of a CPU is not hot, however idle the others are.
const MIN_DEMAND: f64 = 0.02;
/// To replace a hot thread, another must want this many times as much, and [`MIN_DEMAND`] more.
const HYSTERESIS: f64 = 1.5;

/// A thread that may be given a role.
pub struct Candidate<'a> {
    pub tid: Tid,
    pub name: &'a str,
    /// The share of recent time that it ran or waited to run.
    pub demand: f64,
}

/// How the scheduler treats one thread.
#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    /// The name of the profile's group that the thread is in.
    pub group: String,
    /// This is `exclusive` only if the thread has a dedicated CPU.
    pub class: Class,
    /// The CPU that is kept for it.
    pub dedicated_cpu: Option<usize>,
}

/// The threads of one container that have a role. Its other threads are scheduled plainly.
pub type Roles = BTreeMap<Tid, Role>;

/// The roles in every container that has a profile.
pub type RolesByContainer = Arc<HashMap<ContainerId, Roles>>;

/// A started container with a profile, whose threads are to be given roles.
#[derive(Clone, PartialEq)]
pub struct ProfiledContainer {
    pub id: ContainerId,
    /// The path of its cgroup, below the cgroup root.
    pub cgroup: PathBuf,
    pub profile: AppliedProfile,
    /// The CPUs of each core that it owns.
    pub cores: Vec<CpuSet>,
}

/// Gives each thread to the profile's first group that takes it. `cores` are those that the
/// container owns, and `before` are the last roles, which are kept where they can be.
pub fn assign(
    profile: &AppliedProfile,
    cores: &[CpuSet],
    threads: &[Candidate],
    before: &Roles,
    affinity: impl Fn(Tid) -> CpuSet,
) -> Roles {
    let mut roles = Roles::new();
    for group in &profile.groups {
        let admits = group.admits();
        let mut members: Vec<&Candidate> = threads
            .iter()
            .filter(|thread| !roles.contains_key(&thread.tid) && admits(thread.name))
            .collect();
        if group.hottest {
            let score = |thread: &Candidate| match before.get(&thread.tid) {
                Some(role) if role.group == group.name => thread.demand * HYSTERESIS + MIN_DEMAND,
                _ => thread.demand,
            };
            members.retain(|thread| score(thread) >= MIN_DEMAND);
            members.sort_by(|a, b| score(b).total_cmp(&score(a)));
            members.truncate(profile.threads as usize);
        }
        let dedicated = match group.class {
            Class::Exclusive => dedicate_cpus(&members, cores, before, &affinity),
            _ => BTreeMap::new(),
        };
        for thread in members {
            let dedicated_cpu = dedicated.get(&thread.tid).copied();
            let lacks_core = group.class == Class::Exclusive && dedicated_cpu.is_none();
            let class = if lacks_core { Class::Latency } else { group.class };
            roles.insert(thread.tid, Role { group: group.name.clone(), class, dedicated_cpu });
        }
    }
    roles
}

/// Gives each thread one CPU of an owned core, while cores last. Threads that have pinned
/// themselves choose first, and no thread moves unless it must.
fn dedicate_cpus(
    threads: &[&Candidate],
    cores: &[CpuSet],
    before: &Roles,
    affinity: impl Fn(Tid) -> CpuSet,
) -> BTreeMap<Tid, usize> {
    let last_cpu = |tid: Tid| before.get(&tid)?.dedicated_cpu;
    let held: CpuSet = threads.iter().filter_map(|thread| last_cpu(thread.tid)).collect();
    let options = |thread: &&Candidate| {
        let allowed = affinity(thread.tid);
        let first_allowed = |(core, cpus): (usize, &CpuSet)| {
            Some((core, cpus.iter().find(|&cpu| allowed.contains(cpu))?))
        };
        (thread.tid, cores.iter().enumerate().filter_map(first_allowed).collect::<Vec<_>>())
    };
    let mut choosers: Vec<_> = threads.iter().map(options).collect();
    choosers.sort_by_key(|(tid, options)| (options.len(), last_cpu(*tid).is_none()));

    let mut taken = HashSet::new();
    let choose = |(tid, options): (Tid, Vec<(usize, usize)>)| {
        let free = options.into_iter().filter(|(core, _)| !taken.contains(core));
        let (core, cpu) = free
            .min_by_key(|&(core, cpu)| (last_cpu(tid) != Some(cpu), cores[core].overlaps(&held)))?;
        taken.insert(core);
        Some((tid, cpu))
    };
    choosers.into_iter().filter_map(choose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::profile::built_in, model::cpuset::cpus};

    fn candidates(demands: &[f64]) -> Vec<Candidate<'static>> {
        (1..).zip(demands).map(|(tid, &demand)| Candidate { tid, name: "python", demand }).collect()
    }

    fn step(demands: &[f64], cores: &[&str], before: &Roles) -> Roles {
        let cores: Vec<_> = cores.iter().map(|core| cpus(core)).collect();
        assign(&built_in("onnx", 2), &cores, &candidates(demands), before, |_| cpus("0-7"))
    }

    fn dedicated(roles: &Roles) -> Vec<(Tid, Option<usize>)> {
        roles.iter().map(|(&tid, role)| (tid, role.dedicated_cpu)).collect()
    }

    #[test]
    fn hot_threads_keep_their_cpus_until_clearly_beaten() {
        let cores = ["2-3", "4-5"];
        assert_eq!(dedicated(&step(&[0.0, 0.01, 0.0], &cores, &Roles::new())), []);
        let first = step(&[0.1, 0.9, 0.8], &cores, &Roles::new());
        assert_eq!(dedicated(&first), [(2, Some(2)), (3, Some(4))]);
        assert_eq!(step(&[0.9, 0.7, 0.8], &cores, &first), first);
        assert_eq!(step(&[0.0, 0.0, 0.0], &cores, &first), first);
        assert_eq!(
            dedicated(&step(&[0.9, 0.2, 0.5], &cores, &first)),
            [(1, Some(2)), (3, Some(4))]
        );
    }

    #[test]
    fn without_a_core_exclusive_means_latency() {
        let roles = step(&[0.5, 0.9], &["2-3"], &Roles::new());
        assert_eq!((roles[&1].class, roles[&2].class), (Class::Latency, Class::Exclusive));
    }

    #[test]
    fn a_pinned_thread_gets_the_core_that_it_chose() {
        let before = step(&[0.9, 0.0], &["2-3", "4-5"], &Roles::new());
        let affinity = |tid| cpus(if tid == 2 { "3" } else { "2-5" });
        let (profile, cores) = (built_in("onnx", 2), [cpus("2-3"), cpus("4-5")]);
        let roles = assign(&profile, &cores, &candidates(&[0.9, 0.9]), &before, affinity);
        assert_eq!(dedicated(&roles), [(1, Some(4)), (2, Some(3))]);
    }

    #[test]
    fn every_rank_of_a_trainer_is_matched_by_name() {
        let rank = ["python3", "pt_data_worker", "pt_autograd_1", "pt_data_pin"];
        let threads: Vec<_> = (0..)
            .zip(rank.repeat(2))
            .map(|(tid, name)| Candidate { tid, name, demand: 0.0 })
            .collect();
        let roles = assign(&built_in("pytorch", 1), &[], &threads, &Roles::new(), |_| cpus(""));
        let classes: Vec<_> = (0..8).map(|tid| roles.get(&tid).map(|role| role.class)).collect();
        let expected = [None, Some(Class::Yield), Some(Class::Latency), Some(Class::Latency)];
        assert_eq!(classes, expected.repeat(2));
    }
}
