//! What only the cgroup tree knows: ids, and the limits of pods and systemd units.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use super::{ContainerPolicy, tree_watch::TreeWatch};
use crate::{
    model::{container::ContainerId, millicores::Limit},
    sys::cgroup::{self, CgroupId},
};

const MAX_DEPTH: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Landmark {
    pub id: CgroupId,
    pub limit: Option<Limit>,
    pub holds_pods: bool,
}

#[derive(Debug, Default)]
pub struct Survey {
    /// Containers that have started.
    pub containers: HashMap<ContainerId, CgroupId>,
    /// Other cgroups that matter: pods, the kubelet's root, and any with a limit.
    pub landmarks: BTreeMap<PathBuf, Landmark>,
    /// The node is itself a container, as kind's are.
    pub is_nested: bool,
}

impl Survey {
    /// Quick: looks only at containers that are new, and at their pods.
    pub fn find_containers(&mut self, root: &Path, containers: &[ContainerPolicy]) {
        let mut found = HashMap::with_capacity(containers.len());
        for container in containers {
            let id = self.containers.get(&container.id).copied().or_else(|| {
                let path = container.cgroup.as_ref().filter(|_| container.has_started)?;
                let id = cgroup::id(&root.join(path))?;
                // A walk may have met it before the runtime named it.
                self.landmarks.retain(|landmark, _| !landmark.starts_with(path));
                if let Some(pod) = container.pod_cgroup() {
                    self.visit(root, pod, true);
                }
                Some(id)
            });
            found.extend(id.map(|id| (container.id.clone(), id)));
        }
        self.containers = found;
    }

    /// Walks the tree, but not inside known pods, where a tenant could make it large.
    pub fn walk(&mut self, root: &Path, containers: &[ContainerPolicy], watch: &TreeWatch) {
        let pods: HashSet<&Path> =
            containers.iter().filter_map(ContainerPolicy::pod_cgroup).collect();
        let known: HashSet<&Path> =
            containers.iter().filter_map(|container| container.cgroup.as_deref()).collect();
        self.landmarks.clear();
        // Every cgroup has this file but the kernel's root.
        self.is_nested = root.join("cgroup.type").exists();
        watch.add(root);
        let mut parents = vec![PathBuf::new()];
        while let Some(parent) = parents.pop() {
            for entry in fs::read_dir(root.join(&parent)).into_iter().flatten().flatten() {
                if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    continue;
                }
                let path = parent.join(entry.file_name());
                if known.contains(path.as_path()) {
                    continue;
                }
                let is_pod = pods.contains(path.as_path());
                watch.add(&entry.path());
                self.visit(
                    root,
                    &path,
                    is_pod || entry.file_name().to_string_lossy().contains("kubepods"),
                );
                if !is_pod && path.iter().count() < MAX_DEPTH {
                    parents.push(path);
                }
            }
        }
    }

    fn visit(&mut self, root: &Path, path: &Path, holds_pods: bool) {
        let folder = root.join(path);
        let limit = cgroup::limit(&folder);
        if (holds_pods || limit.is_some())
            && let Some(id) = cgroup::id(&folder)
        {
            self.landmarks.insert(path.to_owned(), Landmark { id, limit, holds_pods });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::container::Tier, scheduler::policy_for};

    #[test]
    fn limits_are_found_on_units_and_pods_but_not_inside_containers() {
        let root = tempfile::tempdir().unwrap();
        let tree = [
            ("system.slice", "max"),
            ("system.slice/a.service", "20000"),
            ("system.slice/b.service", "max"),
            ("kubepods", "max"),
            ("kubepods/poda", "50000"),
            ("kubepods/poda/a", "10000"),
            ("kubepods/poda/a/child", "5000"),
        ];
        for (path, quota) in tree {
            fs::create_dir(root.path().join(path)).unwrap();
            fs::write(root.path().join(path).join("cpu.max"), format!("{quota} 100000\n")).unwrap();
        }
        let containers = [
            policy_for("poda", "a", Tier::Normal, 0),
            policy_for("podb", "unborn", Tier::Normal, 0),
        ];
        let mut survey = Survey::default();
        let mut watch = TreeWatch::new();
        assert!(watch.calls_for_walk());
        survey.walk(root.path(), &containers, &watch);
        survey.find_containers(root.path(), &containers);

        let found: Vec<_> = survey
            .landmarks
            .iter()
            .map(|(path, mark)| {
                (path.to_str().unwrap(), mark.limit.map(|limit| limit.rate.0), mark.holds_pods)
            })
            .collect();
        assert_eq!(
            found,
            [
                ("kubepods", None, true),
                ("kubepods/poda", Some(500), true),
                ("system.slice/a.service", Some(200), false)
            ]
        );
        assert_eq!(survey.containers.keys().collect::<Vec<_>>(), ["a"]);
    }
}
