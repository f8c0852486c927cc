//! From the policy and the cgroup tree to the scheduler's groups. Pure.

use std::{collections::HashMap, path::Path};

use crate::{
    model::{
        container::{ContainerId, Tier},
        cpuset::CpuSet,
        millicores::{Limit, Millicores},
    },
    scheduler::{ContainerPolicy, Policy, survey::Survey},
    sys::cgroup::CgroupId,
};

/// Enough for `runc init` to start a container promptly on a full node.
const STRAY_REQUEST: Millicores = Millicores(100);
/// Requests may fill the shared pool but for the floor of `low` and `background`.
const PROMISABLE_PER_CPU: u64 = 990;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GroupKey {
    /// Tasks outside pods.
    System,
    /// Tasks in pods but in no known container.
    Strays,
    Container(ContainerId),
    /// A pod or unit with a limit.
    Limited(CgroupId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub key: GroupKey,
    /// Whose request and shares it draws on.
    pub account: GroupKey,
    /// The nearest ancestor whose limit also binds it.
    pub parent: Option<GroupKey>,
    pub tier: Tier,
    pub shares: u32,
    /// What it is promised of the shared pool.
    pub promise: Millicores,
    /// How many of its threads may each take a whole core.
    pub spread: u32,
    pub limit: Option<Limit>,
    pub owned: CpuSet,
    pub near: CpuSet,
    pub has_roles: bool,
    pub has_dedicated_cpus: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Groups {
    pub groups: Vec<Group>,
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
            promise: if tier.scavenges() { Millicores::ZERO } else { request },
            spread: if tier == Tier::Critical { request.whole_cpus() } else { 0 },
            limit: None,
            owned: CpuSet::default(),
            near: CpuSet::default(),
            has_roles: false,
            has_dedicated_cpus: false,
        }
    }
}

pub fn build(policy: &Policy, survey: &Survey) -> Groups {
    let mut pods = HashMap::<&Path, Vec<&ContainerPolicy>>::new();
    for container in &policy.containers {
        if let Some(pod) = container.pod_cgroup() {
            pods.entry(pod).or_default().push(container);
        }
    }
    let binding_limit = |path: &Path| {
        let landmark = survey.landmarks.get(path)?;
        let implied = |limit: &Limit| {
            pods.get(path).is_some_and(|containers| limits_imply(containers, *limit, survey))
        };
        Some((GroupKey::Limited(landmark.id), landmark.limit.filter(|limit| !implied(limit))?))
    };
    let parent_of =
        |path: &Path| path.ancestors().skip(1).find_map(binding_limit).map(|(key, _)| key);

    // The system's group then also holds the other nodes, and the machine that they run on.
    let outsiders =
        Millicores(if survey.is_nested { policy.topology.cpus().len() as u32 * 500 } else { 0 });
    let mut members = HashMap::new();
    let mut groups = vec![
        Group::new(GroupKey::System, Tier::Normal, policy.system_request.max(outsiders)),
        Group::new(GroupKey::Strays, Tier::Normal, STRAY_REQUEST),
    ];
    for container in &policy.containers {
        let key = GroupKey::Container(container.id.clone());
        members.extend(survey.containers.get(&container.id).map(|&id| (id, key.clone())));
        let fellows = container
            .pod_cgroup()
            .and_then(|pod| pods.get(pod))
            .map(Vec::as_slice)
            .unwrap_or_default();
        let group = Group::new(key, container.tier, effective_request(container, fellows));
        groups.push(Group {
            parent: container.cgroup.as_deref().and_then(parent_of),
            promise: group.promise.less(Millicores::of_cpus(container.owned.len())),
            limit: container.limit.filter(|_| !container.sandboxed),
            owned: container.owned.clone(),
            near: container.near.clone(),
            has_roles: container.has_profile,
            has_dedicated_cpus: container.has_exclusive_threads,
            ..group
        });
    }
    for (path, landmark) in &survey.landmarks {
        let in_pods = path
            .ancestors()
            .any(|path| survey.landmarks.get(path).is_some_and(|landmark| landmark.holds_pods));
        let sandbox =
            pods.get(path.as_path()).and_then(|pod| pod.first()).filter(|first| first.sandboxed);
        let (account, tier) = match sandbox {
            Some(first) => (GroupKey::Container(first.id.clone()), first.tier),
            None => (if in_pods { GroupKey::Strays } else { GroupKey::System }, Tier::Normal),
        };
        let parent = parent_of(path);
        let Some((key, limit)) = binding_limit(path) else {
            members.insert(landmark.id, parent.filter(|_| sandbox.is_none()).unwrap_or(account));
            continue;
        };
        members.insert(landmark.id, key.clone());
        groups.push(Group {
            account,
            parent,
            limit: Some(limit),
            ..Group::new(key, tier, Millicores::ZERO)
        });
    }

    let owned = CpuSet::union(groups.iter().map(|group| &group.owned));
    shrink_promises(&mut groups, (policy.topology.cpus() - &owned).len());
    Groups { groups, members, lent: policy.lent.clone(), reserved: policy.reserved.clone() }
}

/// The kubelet's usual pod limit is the sum of its containers'. Enforcing that a second time would
/// only let one container's rounding throttle another.
fn limits_imply(containers: &[&ContainerPolicy], pod_limit: Limit, survey: &Survey) -> bool {
    let enforced = |container: &&ContainerPolicy| {
        Some(
            container
                .limit
                .filter(|_| !container.sandboxed && survey.containers.contains_key(&container.id))?
                .rate,
        )
    };
    containers
        .iter()
        .map(enforced)
        .sum::<Option<Millicores>>()
        .is_some_and(|sum| sum <= pod_limit.rate)
}

/// Containers without a request share what a pod-level request has left over.
fn effective_request(container: &ContainerPolicy, pod: &[&ContainerPolicy]) -> Millicores {
    if container.sandboxed
        && let Some(first) = pod.first()
    {
        let whole =
            pod.iter().map(|fellow| fellow.request).sum::<Millicores>().max(container.pod_request);
        return if first.id == container.id { whole } else { Millicores::ZERO };
    } else if container.request > Millicores::ZERO {
        return container.request;
    }
    let spare = container.pod_request.less(pod.iter().map(|fellow| fellow.request).sum());
    let takers = pod.iter().filter(|fellow| fellow.request == Millicores::ZERO).count();
    Millicores(spare.0 / takers.max(1) as u32)
}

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
        config::FallbackMethod,
        model::{cpuset::cpus, topology::uniform},
        scheduler::{policy_for, survey::Landmark},
    };

    fn limit(millicores: i64) -> Option<Limit> {
        Limit::new(millicores * 100, 0)
    }

    /// Containers get cgroup ids from 100, landmarks from 0.
    fn groups_for(containers: Vec<ContainerPolicy>, landmarks: &[(&str, i64)]) -> Groups {
        let landmark = |(id, &(path, rate)): (u64, &(&str, i64))| {
            (
                path.into(),
                Landmark { id, limit: limit(rate), holds_pods: path.starts_with("kubepods") },
            )
        };
        let survey = Survey {
            containers: containers
                .iter()
                .map(|container| container.id.clone())
                .zip(100..)
                .collect(),
            landmarks: (0..).zip(landmarks).map(landmark).collect(),
            is_nested: false,
        };
        let policy = Policy {
            topology: uniform(2, 2).into(),
            enforce: true,
            observing: false,
            fallback: FallbackMethod::Weight,
            system_request: Millicores(500),
            lent: cpus(""),
            reserved: cpus("0"),
            containers,
        };
        build(&policy, &survey)
    }

    fn promises(groups: &Groups) -> Vec<u32> {
        groups.groups.iter().map(|group| group.promise.0).collect()
    }

    #[test]
    fn only_uncovered_requests_of_normal_and_above_are_promised() {
        let owner =
            ContainerPolicy { owned: cpus("2-3"), ..policy_for("poda", "a", Tier::Critical, 2500) };
        let groups = groups_for(vec![owner, policy_for("podb", "b", Tier::Low, 900)], &[]);
        assert_eq!(promises(&groups), [500, 100, 500, 0]);
        assert_eq!((groups.groups[2].spread, groups.groups[3].shares), (3, 921));
    }

    #[test]
    fn promises_that_do_not_fit_shrink_in_proportion() {
        let groups = groups_for(vec![policy_for("poda", "a", Tier::High, 7320)], &[]);
        assert_eq!(promises(&groups), [250, 50, 3660]);
    }

    #[test]
    fn a_pod_level_request_goes_to_containers_without_one() {
        let member = |id, request| ContainerPolicy {
            pod_request: Millicores(1000),
            ..policy_for("poda", id, Tier::Normal, request)
        };
        assert_eq!(
            promises(&groups_for(vec![member("a", 400), member("b", 0), member("c", 0)], &[]))[2..],
            [400, 300, 300]
        );
    }

    #[test]
    fn a_pods_limit_counts_only_where_it_adds_something() {
        let member =
            |id| ContainerPolicy { limit: limit(500), ..policy_for("poda", id, Tier::Normal, 0) };
        for (pod_limit, parent) in [(1000, None), (700, Some(GroupKey::Limited(0)))] {
            let groups =
                groups_for(vec![member("a"), member("b")], &[("kubepods/poda", pod_limit)]);
            assert_eq!(groups.groups[2].parent, parent);
            assert_eq!(groups.members[&0], parent.unwrap_or(GroupKey::Strays));
        }
    }

    #[test]
    fn a_sandboxs_pod_runs_on_its_first_containers_account() {
        let member = |id| ContainerPolicy {
            sandboxed: true,
            limit: limit(500),
            ..policy_for("poda", id, Tier::High, 500)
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
