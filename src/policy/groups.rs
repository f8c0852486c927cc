//! Turning containers and cgroups into the scheduler's groups.
//!
//! A group is what the scheduler keeps accounts for: a container, a pod or systemd unit with a limit,
//! or one of two groups for every other task.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use super::enforcement::{EnforcedContainer, Enforcement};
use crate::model::{
    container::{ContainerId, Tier},
    cpuset::CpuSet,
    millicores::{Limit, Millicores},
};

/// This request is enough for `runc init` to start a container promptly on a full node.
const UNREGISTERED_REQUEST: Millicores = Millicores(100);
/// Requests may fill the shared pool, except for the floor of `low` and `background`.
const PROMISABLE_PER_CPU: u64 = 990;

/// The kernel's number for a cgroup, which is the inode of its folder.
pub type CgroupId = u64;

/// What has been read from the cgroup tree.
#[derive(Debug, Default)]
pub struct CgroupScan {
    /// The cgroups of the containers that have started.
    pub containers: HashMap<ContainerId, CgroupId>,
    /// The other cgroups that matter, by path: pods, the kubelet's own levels, and any with a limit.
    pub others: BTreeMap<PathBuf, ScannedCgroup>,
    /// The `cpu.max.burst` of each cgroup above that has a limit and a burst.
    pub bursts: HashMap<CgroupId, Duration>,
    /// The node is itself a container, as kind's nodes are.
    pub is_nested: bool,
}

/// A cgroup that is not a container's.
#[derive(Clone, Copy, Debug)]
pub struct ScannedCgroup {
    pub id: CgroupId,
    pub limit: Option<Limit>,
    /// It is a pod, or one of the kubelet's levels above pods.
    pub holds_pods: bool,
}

/// What a group stands for. It stays the same from one update to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GroupKey {
    /// Tasks outside pods.
    System,
    /// Tasks in pods but in no known container.
    Unregistered,
    Container(ContainerId),
    /// A pod or unit with a limit.
    Limited(CgroupId),
}

/// One set of tasks with a tier, a request and perhaps a limit.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub key: GroupKey,
    /// The group whose request and shares it draws on, which is usually itself.
    pub account: GroupKey,
    /// The nearest ancestor whose limit also binds it.
    pub parent: Option<GroupKey>,
    pub tier: Tier,
    pub shares: u32,
    /// The part of its request that the shared pool must serve.
    pub promise: Millicores,
    /// How many of its threads may each take a whole core.
    pub spread: u32,
    /// Each of its threads keeps `low` and `background` off its core while it runs. They lose
    /// more than it gains, so a tier alone does not ask for this.
    pub claims_while_running: bool,
    pub limit: Option<Limit>,
    /// How much unused quota its limit saves beyond one period's.
    pub burst: Duration,
    pub owned: CpuSet,
    /// The CPUs next to its devices.
    pub near: CpuSet,
    pub has_roles: bool,
    pub has_dedicated_cpus: bool,
    /// The scheduler keeps some of its threads next to their GPUs.
    pub has_ranks: bool,
    /// The scheduler keeps its threads on the CPUs that it owns.
    pub is_confined: bool,
}

/// Everything that goes into the scheduler's maps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Groups {
    pub groups: Vec<Group>,
    /// A task belongs to the group of its nearest ancestor cgroup that is listed here.
    pub members: HashMap<CgroupId, GroupKey>,
    pub lent: CpuSet,
    pub reserved: CpuSet,
}

impl Group {
    fn new(key: GroupKey, tier: Tier, request: Millicores) -> Self {
        Self {
            account: key.clone(),
            key,
            parent: None,
            tier,
            shares: request.shares(),
            promise: if tier.is_below_normal() { Millicores::ZERO } else { request },
            spread: if tier == Tier::Critical { request.whole_cpus() } else { 0 },
            claims_while_running: false,
            limit: None,
            burst: Duration::ZERO,
            owned: CpuSet::default(),
            near: CpuSet::default(),
            has_roles: false,
            has_dedicated_cpus: false,
            has_ranks: false,
            is_confined: false,
        }
    }
}

/// Makes a group for each container and each limit that needs enforcing, and assigns the cgroups to
/// them.
pub fn build<'a>(enforcement: &Enforcement, scan: &'a CgroupScan) -> Groups {
    let mut pods = HashMap::<&Path, Vec<&EnforcedContainer>>::new();
    for container in &enforcement.containers {
        if let Some(pod) = container.pod_cgroup() {
            pods.entry(pod).or_default().push(container);
        }
    }
    let binds = |(path, cgroup): (&'a PathBuf, &ScannedCgroup)| {
        let implied = |limit: &Limit| {
            pods.get(path.as_path()).is_some_and(|pod| limits_imply(pod, *limit, scan))
        };
        Some((path.as_os_str(), (cgroup.id, cgroup.limit.filter(|limit| !implied(limit))?)))
    };
    // Comparing paths by their components would be most of the time that a container's start waits.
    let binding: BTreeMap<&OsStr, _> = scan.others.iter().filter_map(binds).collect();
    let binding_limit = |path: &Path| {
        binding.get(path.as_os_str()).map(|&(id, limit)| (GroupKey::Limited(id), limit))
    };
    let parent_of =
        |path: &Path| path.ancestors().skip(1).find_map(binding_limit).map(|(key, _)| key);
    let burst_of = |id: &CgroupId| scan.bursts.get(id).copied().unwrap_or_default();

    // On a nested node, the system's group also holds the other nodes and the machine below them.
    let outsiders =
        Millicores(if scan.is_nested { enforcement.topology.cpus().len() as u32 * 500 } else { 0 });
    let mut members = HashMap::new();
    let mut groups = vec![
        Group::new(GroupKey::System, Tier::Normal, enforcement.system_request.max(outsiders)),
        Group::new(GroupKey::Unregistered, Tier::Normal, UNREGISTERED_REQUEST),
    ];
    for container in &enforcement.containers {
        let key = GroupKey::Container(container.id.clone());
        members.extend(scan.containers.get(&container.id).map(|&id| (id, key.clone())));
        let in_same_pod = container
            .pod_cgroup()
            .and_then(|pod| pods.get(pod))
            .map(Vec::as_slice)
            .unwrap_or_default();
        let group = Group::new(key, container.tier, effective_request(container, in_same_pod));
        groups.push(Group {
            parent: container.cgroup.as_deref().and_then(parent_of),
            promise: group.promise.less(Millicores::of_cpus(container.owned.len())),
            limit: container.limit.filter(|_| !container.sandboxed),
            burst: scan.containers.get(&container.id).map_or(Duration::ZERO, burst_of),
            owned: container.owned.clone(),
            near: container.near.clone(),
            has_roles: container.has_profile || container.has_ranks,
            claims_while_running: container.has_profile && container.tier == Tier::High,
            has_ranks: container.has_ranks,
            is_confined: container.needs_confining,
            has_dedicated_cpus: container.has_exclusive_threads,
            ..group
        });
    }
    for (path, cgroup) in &scan.others {
        let in_pods = path
            .ancestors()
            .any(|path| scan.others.get(path).is_some_and(|cgroup| cgroup.holds_pods));
        let sandbox =
            pods.get(path.as_path()).and_then(|pod| pod.first()).filter(|first| first.sandboxed);
        let (account, tier) = match sandbox {
            Some(first) => (GroupKey::Container(first.id.clone()), first.tier),
            None => (if in_pods { GroupKey::Unregistered } else { GroupKey::System }, Tier::Normal),
        };
        let parent = parent_of(path);
        let Some((key, limit)) = binding_limit(path) else {
            members.insert(cgroup.id, parent.filter(|_| sandbox.is_none()).unwrap_or(account));
            continue;
        };
        members.insert(cgroup.id, key.clone());
        groups.push(Group {
            account,
            parent,
            limit: Some(limit),
            burst: burst_of(&cgroup.id),
            ..Group::new(key, tier, Millicores::ZERO)
        });
    }

    let owned = CpuSet::union(groups.iter().map(|group| &group.owned));
    shrink_promises(&mut groups, (enforcement.topology.cpus() - &owned).len());
    Groups {
        groups,
        members,
        lent: enforcement.lent.clone(),
        reserved: enforcement.reserved.clone(),
    }
}

/// Whether the containers' own limits keep a pod within its limit. The kubelet's usual pod limit is
/// their sum, and enforcing that too would only let one container's rounding throttle another.
fn limits_imply(containers: &[&EnforcedContainer], pod_limit: Limit, scan: &CgroupScan) -> bool {
    let enforced = |container: &&EnforcedContainer| {
        Some(
            container
                .limit
                .filter(|_| !container.sandboxed && scan.containers.contains_key(&container.id))?
                .rate,
        )
    };
    containers
        .iter()
        .map(enforced)
        .sum::<Option<Millicores>>()
        .is_some_and(|sum| sum <= pod_limit.rate)
}

/// Returns the request that a container is scheduled with. Containers without one share what a
/// pod-level request has left over, and a sandbox's first container stands for its whole pod.
fn effective_request(container: &EnforcedContainer, pod: &[&EnforcedContainer]) -> Millicores {
    if container.sandboxed
        && let Some(first) = pod.first()
    {
        let whole =
            pod.iter().map(|other| other.request).sum::<Millicores>().max(container.pod_request);
        return if first.id == container.id { whole } else { Millicores::ZERO };
    } else if container.request > Millicores::ZERO {
        return container.request;
    }
    let spare = container.pod_request.less(pod.iter().map(|other| other.request).sum());
    let sharers = pod.iter().filter(|other| other.request == Millicores::ZERO).count();
    Millicores(spare.0 / sharers.max(1) as u32)
}

/// Scales the promises down in proportion, if they exceed the shared pool.
fn shrink_promises(groups: &mut [Group], shared_cpus: usize) {
    let room = shared_cpus as u64 * PROMISABLE_PER_CPU;
    let total: u64 = groups.iter().map(|group| u64::from(group.promise.0)).sum();
    if total > room {
        for group in groups.iter_mut().filter(|group| group.promise > Millicores::ZERO) {
            group.promise = Millicores((u64::from(group.promise.0) * room / total).max(1) as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::cpuset::cpus,
        policy::enforcement::{enforced, enforcement_of},
    };

    fn limit(millicores: i64) -> Option<Limit> {
        Limit::new(millicores * 100, 0)
    }

    /// Containers get cgroup IDs from 100, and other cgroups from 0.
    fn groups_for(containers: Vec<EnforcedContainer>, others: &[(&str, i64)]) -> Groups {
        let cgroup = |(id, &(path, rate)): (u64, &(&str, i64))| {
            (
                path.into(),
                ScannedCgroup { id, limit: limit(rate), holds_pods: path.starts_with("kubepods") },
            )
        };
        let scan = CgroupScan {
            containers: containers
                .iter()
                .map(|container| container.id.clone())
                .zip(100..)
                .collect(),
            others: (0..).zip(others).map(cgroup).collect(),
            ..CgroupScan::default()
        };
        build(&enforcement_of(containers), &scan)
    }

    fn promises(groups: &Groups) -> Vec<u32> {
        groups.groups.iter().map(|group| group.promise.0).collect()
    }

    #[test]
    fn only_uncovered_requests_of_normal_and_above_are_promised() {
        let owner =
            EnforcedContainer { owned: cpus("2-3"), ..enforced("poda", "a", Tier::Critical, 2500) };
        let groups = groups_for(vec![owner, enforced("podb", "b", Tier::Low, 900)], &[]);
        assert_eq!(promises(&groups), [500, 100, 500, 0]);
        assert_eq!((groups.groups[2].spread, groups.groups[3].shares), (3, 921));
    }

    #[test]
    fn only_high_with_a_profile_claims_while_running() {
        let claims = |tier, has_profile| {
            let container = EnforcedContainer { has_profile, ..enforced("poda", "a", tier, 500) };
            groups_for(vec![container], &[]).groups[2].claims_while_running
        };
        assert!(claims(Tier::High, true));
        assert!(!claims(Tier::High, false));
        assert!(!claims(Tier::Normal, true));
        assert!(!claims(Tier::Critical, true));
    }

    #[test]
    fn promises_that_do_not_fit_shrink_in_proportion() {
        let groups = groups_for(vec![enforced("poda", "a", Tier::High, 7320)], &[]);
        assert_eq!(promises(&groups), [250, 50, 3660]);
    }

    #[test]
    fn a_pod_level_request_goes_to_containers_without_one() {
        let member = |id, request| EnforcedContainer {
            pod_request: Millicores(1000),
            ..enforced("poda", id, Tier::Normal, request)
        };
        assert_eq!(
            promises(&groups_for(vec![member("a", 400), member("b", 0), member("c", 0)], &[]))[2..],
            [400, 300, 300]
        );
    }

    #[test]
    fn a_pods_limit_counts_only_where_it_adds_something() {
        let member =
            |id| EnforcedContainer { limit: limit(500), ..enforced("poda", id, Tier::Normal, 0) };
        for (pod_limit, parent) in [(1000, None), (700, Some(GroupKey::Limited(0)))] {
            let groups =
                groups_for(vec![member("a"), member("b")], &[("kubepods/poda", pod_limit)]);
            assert_eq!(groups.groups[2].parent, parent);
            assert_eq!(groups.members[&0], parent.unwrap_or(GroupKey::Unregistered));
        }
    }

    #[test]
    fn a_sandboxs_pod_runs_on_its_first_containers_account() {
        let member = |id| EnforcedContainer {
            sandboxed: true,
            limit: limit(500),
            ..enforced("poda", id, Tier::High, 500)
        };
        let account = GroupKey::Container("a".into());
        let groups = groups_for(vec![member("a"), member("b")], &[("kubepods/poda", 1000)]);
        assert_eq!(promises(&groups)[2..], [1000, 0, 0]);
        let pod = &groups.groups[4];
        assert_eq!((&pod.account, pod.tier, pod.limit), (&account, Tier::High, limit(1000)));
        assert_eq!(groups_for(vec![member("a")], &[("kubepods/poda", 0)]).members[&0], account);
    }

    #[test]
    fn units_keep_their_nested_quotas_and_share_the_systems_request() {
        let groups = groups_for(vec![], &[("a.slice", 800), ("a.slice/b.service", 200)]);
        let unit = &groups.groups[3];
        assert_eq!(
            (&unit.account, &unit.parent, unit.limit),
            (&GroupKey::System, &Some(GroupKey::Limited(0)), limit(200))
        );
    }
}
