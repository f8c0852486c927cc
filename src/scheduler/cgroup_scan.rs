//! Reading what only the cgroup tree knows: cgroup IDs, and the limits of pods and systemd units.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    time::Duration,
};

use super::tree_watch::TreeWatch;
use crate::{
    policy::{
        enforcement::EnforcedContainer,
        groups::{CgroupId, CgroupScan, ScannedCgroup},
    },
    sys::cgroup,
};

const MAX_DEPTH: usize = 12;

/// Keeps a [`CgroupScan`] current.
pub struct CgroupScanner<'a> {
    root: &'a Path,
    watch: TreeWatch,
    scan: CgroupScan,
}

impl<'a> CgroupScanner<'a> {
    /// `root` is where the cgroup tree is mounted.
    pub fn new(root: &'a Path) -> Self {
        Self { root, watch: TreeWatch::new(), scan: CgroupScan::default() }
    }

    /// Brings the containers up to date. This is quick, as it reads only the new ones and their pods.
    pub fn find_containers(&mut self, containers: &[EnforcedContainer]) -> &CgroupScan {
        let mut found = HashMap::with_capacity(containers.len());
        for container in containers {
            let id = self.scan.containers.get(&container.id).copied().or_else(|| {
                let path = container.cgroup.as_ref().filter(|_| container.has_started)?;
                let id = cgroup::or_log(cgroup::id(&self.root.join(path)))?;
                if container.limit.is_some() {
                    self.read_burst(path, id);
                }
                // A walk may have met its cgroup before the runtime said whose it was.
                self.scan.others.retain(|other, _| !other.starts_with(path));
                if let Some(pod) = container.pod_cgroup() {
                    self.visit(pod, true);
                }
                Some(id)
            });
            found.extend(id.map(|id| (container.id.clone(), id)));
        }
        self.scan.containers = found;
        &self.scan
    }

    /// Whether the cgroup of a container that has started has not been found.
    pub fn lacks_any(&self, containers: &[EnforcedContainer]) -> bool {
        containers.iter().any(|it| it.has_started && !self.scan.containers.contains_key(&it.id))
    }

    /// Walks the tree if it may have changed, and returns whether it did. The walk does not enter
    /// known pods, inside which a container could make the tree as large as it liked.
    pub fn walk_if_due(&mut self, containers: &[EnforcedContainer]) -> bool {
        if !self.watch.calls_for_walk() {
            return false;
        }
        let pods: HashSet<_> = containers.iter().filter_map(|it| it.pod_cgroup()).collect();
        let known: HashSet<_> = containers.iter().filter_map(|it| it.cgroup.as_deref()).collect();
        self.scan.others.clear();
        self.scan.bursts.clear();
        // NRI does not report a burst, and the agents that set one write it to the cgroup.
        for container in containers.iter().filter(|container| container.limit.is_some()) {
            if let (Some(path), Some(&id)) =
                (&container.cgroup, self.scan.containers.get(&container.id))
            {
                self.read_burst(path, id);
            }
        }
        // Every cgroup has this file but the kernel's root.
        self.scan.is_nested = self.root.join("cgroup.type").exists();
        self.watch.add(self.root);
        let mut parents = vec![self.root.to_owned()];
        while let Some(parent) = parents.pop() {
            for folder in cgroup::or_log(cgroup::children(&parent)).into_iter().flatten() {
                let path = folder.strip_prefix(self.root).unwrap_or(&folder);
                if known.contains(path) {
                    continue;
                }
                let is_pod = pods.contains(path);
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                self.watch.add(&folder);
                self.visit(path, is_pod || name.contains("kubepods"));
                if !is_pod && path.iter().count() < MAX_DEPTH {
                    parents.push(folder);
                }
            }
        }
        true
    }

    fn visit(&mut self, path: &Path, holds_pods: bool) {
        let folder = self.root.join(path);
        let limit = cgroup::or_log(cgroup::limit(&folder));
        if (holds_pods || limit.is_some())
            && let Some(id) = cgroup::or_log(cgroup::id(&folder))
        {
            self.scan.others.insert(path.to_owned(), ScannedCgroup { id, limit, holds_pods });
            if limit.is_some() {
                self.read_burst(path, id);
            }
        }
    }

    fn read_burst(&mut self, path: &Path, id: CgroupId) {
        let burst = cgroup::read(&self.root.join(path), "cpu.max.burst", |text| text.parse().ok());
        let burst = cgroup::or_log(burst).filter(|&micros| micros > 0);
        self.scan.bursts.extend(burst.map(|micros| (id, Duration::from_micros(micros))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    use crate::{model::container::Tier, policy::enforcement::enforced};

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
        let containers =
            [enforced("poda", "a", Tier::Normal, 0), enforced("podb", "unborn", Tier::Normal, 0)];
        let mut scanner = CgroupScanner::new(root.path());
        assert!(scanner.walk_if_due(&containers));
        let scan = scanner.find_containers(&containers);

        let found: Vec<_> = scan
            .others
            .iter()
            .map(|(path, cgroup)| {
                (path.to_str().unwrap(), cgroup.limit.map(|limit| limit.rate.0), cgroup.holds_pods)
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
        assert_eq!(scan.containers.keys().collect::<Vec<_>>(), ["a"]);
    }
}
