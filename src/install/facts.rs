//! What `doctor` finds on the node. It only reads.

use std::{fs, os::unix::fs::FileTypeExt, path::Path, process::Command};

use crate::{
    api::Status,
    sys::{cgroup, host},
};

/// Parts of the names of programs that also set containers' cpusets.
const CPUSET_MANAGERS: [&str; 7] =
    ["nri-resource", "topology-aware", "balloons", "cri-resmgr", "koordlet", "dracpu", "katalyst"];

#[derive(Default)]
pub struct Facts {
    pub kernel: String,
    pub has_sched_ext: bool,
    pub has_btf: bool,
    pub has_cgroup_v2: bool,
    pub has_nri_socket: bool,
    /// Its name and version.
    pub runtime: Option<String>,
    pub kubelet_policy: Option<String>,
    pub cpuset_managers: Vec<String>,
    pub scheduler: Option<String>,
    pub isolated_cpus: String,
    pub has_nvidia_hook: bool,
    pub plugin: Option<Status>,
}

pub fn gather(root: &Path, nri_socket: &Path, plugin: Option<Status>) -> Facts {
    let read =
        |path: &str| fs::read_to_string(root.join(path)).ok().map(|text| text.trim().to_owned());
    let listing = |path: &str| fs::read_dir(root.join(path)).into_iter().flatten().flatten();
    let programs =
        listing("proc").filter_map(|entry| fs::read_to_string(entry.path().join("comm")).ok());
    let plugins =
        listing("opt/nri/plugins").map(|entry| entry.file_name().to_string_lossy().into_owned());
    let mut managers: Vec<_> = (programs.chain(plugins).map(|name| name.trim().to_owned()))
        .filter(|name| CPUSET_MANAGERS.iter().any(|part| name.contains(part)))
        .collect();
    managers.sort();
    managers.dedup();
    let connected =
        plugin.as_ref().map(|status| status.node.runtime.clone()).filter(|name| !name.is_empty());
    let is_cdi = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|line| line.trim().starts_with("mode") && line.contains("cdi"))
    };
    Facts {
        kernel: read("proc/sys/kernel/osrelease").unwrap_or_default(),
        has_sched_ext: root.join("sys/kernel/sched_ext").exists(),
        has_btf: root.join("sys/kernel/btf/vmlinux").exists(),
        has_cgroup_v2: cgroup::is_v2(&root.join("sys/fs/cgroup")),
        has_nri_socket: fs::metadata(nri_socket).is_ok_and(|file| file.file_type().is_socket()),
        runtime: connected.or_else(|| ["containerd", "crio"].into_iter().find_map(version_of)),
        kubelet_policy: host::kubelet_cpu_policy(root),
        cpuset_managers: managers,
        scheduler: read("sys/kernel/sched_ext/root/ops"),
        isolated_cpus: read("sys/devices/system/cpu/isolated").unwrap_or_default(),
        has_nvidia_hook: read("etc/nvidia-container-runtime/config.toml")
            .is_some_and(|text| !text.lines().any(is_cdi)),
        plugin,
    }
}

fn version_of(program: &str) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    Some(format!(
        "{program} {}",
        text.split_whitespace().find(|word| super::checks::version(word).is_some())?
    ))
}
