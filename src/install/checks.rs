//! Judging the facts, with a fix for each that is wrong. Pure.

use serde::Serialize;

use super::facts::Facts;
use crate::model::{text::count, word::words};

words! {
    pub enum Verdict {
        Fine = "ok",
        /// The plugin works, but does less.
        Warning = "warning",
        Failure = "failure",
    }
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    pub found: String,
    /// Empty where it is fine.
    pub fix: &'static str,
}

/// Major and minor, from such as `v1.7.24~ds1`.
pub fn version(text: &str) -> Option<(u32, u32)> {
    let mut parts = text.trim_start_matches('v').split(['.', '-', '+', '~']);
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}

fn fine(name: &'static str, found: impl Into<String>) -> Check {
    Check { name, verdict: Verdict::Fine, found: found.into(), fix: "" }
}

impl Check {
    fn unless(
        self,
        wrong: bool,
        verdict: Verdict,
        found: impl Into<String>,
        fix: &'static str,
    ) -> Self {
        if wrong { Self { verdict, found: found.into(), fix, ..self } } else { self }
    }
}

pub fn run(facts: &Facts) -> Vec<Check> {
    use Verdict::{Failure, Warning};
    let kernel = &facts.kernel;
    let policy = facts.kubelet_policy.as_deref();
    let other = facts.scheduler.as_deref().filter(|name| *name != "temper");
    let node = facts.plugin.as_ref().map(|status| &status.node);
    let containers = facts.plugin.iter().flat_map(|status| &status.containers);
    let hooked = containers.filter(|container| container.reason.contains("legacy hook")).count();
    let dropped =
        node.map(|node| node.mode_reason.as_str()).filter(|why| why.contains("set the cpuset"));
    let problems = node.map(|node| node.problems.join("; ")).unwrap_or_default();
    let keep_one = "keep one cpuset manager, or set mode: tiers";
    let use_cdi = "switch NVIDIA's device plugin to CDI, or pass it --pass-device-specs; until then such containers keep all CPUs";
    vec![
        fine("kernel", format!("{kernel}, with sched_ext")).unless(
            !facts.has_sched_ext, Warning, format!("{kernel}, without sched_ext"),
            "use 6.12 or later with CONFIG_SCHED_CLASS_EXT; until then tiers are only cgroup weights"),
        fine("btf", "present").unless(!facts.has_btf, Warning, "missing", "use a kernel built with CONFIG_DEBUG_INFO_BTF"),
        fine("cgroups", "v2").unless(!facts.has_cgroup_v2, Warning, "not v2", "boot with systemd.unified_cgroup_hierarchy=1; until then only cpusets work"),
        fine("nri-socket", "present").unless(!facts.has_nri_socket, Failure, "missing, or closed to this user", "as root, run `temper install --nri-only`"),
        runtime(facts.runtime.as_deref()),
        fine("kubelet-policy", policy.unwrap_or("no kubelet found")).unless(
            policy == Some("static"), Warning, "static", "set cpuManagerPolicy: none; until then the mode is tiers, and nothing owns cores"),
        fine("cpuset-managers", "no other known one")
            .unless(dropped.is_some(), Warning, dropped.unwrap_or_default(), keep_one)
            .unless(!facts.cpuset_managers.is_empty(), Warning, facts.cpuset_managers.join(", "), keep_one),
        fine("schedulers", "no other").unless(other.is_some(), Warning, other.unwrap_or_default(), "stop it; the kernel takes one sched_ext scheduler at a time"),
        fine("isolcpus", "none").unless(
            !facts.isolated_cpus.is_empty(), Warning, format!("CPUs {}", facts.isolated_cpus), "remove isolcpus= from the kernel's command line, as sched_ext refuses it"),
        fine("gpu-injection", "no sign of NVIDIA's legacy hook")
            .unless(facts.has_nvidia_hook && node.is_none(), Warning, "NVIDIA's runtime is not set to CDI", use_cdi)
            .unless(hooked > 0, Warning, format!("{} got a GPU from NVIDIA's legacy hook", count(hooked, "container")), use_cdi),
        fine("plugin", node.map_or("not running".into(), |node| format!("mode {}, scheduler {}", node.mode, node.scheduler.state)))
            .unless(!problems.is_empty(), Warning, problems, "see its log"),
    ]
}

fn runtime(found: Option<&str>) -> Check {
    let (name, number) = found.and_then(|found| found.split_once(' ')).unwrap_or_default();
    let older = |program: &str, than| {
        name.replace('-', "") == program && version(number).is_some_and(|version| version < than)
    };
    let found = found.unwrap_or("neither containerd nor crio is on PATH");
    fine("runtime", found)
        .unless(name.is_empty(), Verdict::Warning, found, "check by hand for containerd 1.7 or CRI-O 1.28, or later")
        .unless(older("containerd", (2, 0)), Verdict::Warning, found, "prefer containerd 2: early 1.7 releases cannot list a full node's containers to a plugin")
        .unless(older("containerd", (1, 7)) || older("crio", (1, 28)), Verdict::Failure, found, "upgrade to containerd 1.7 or CRI-O 1.28, or later")
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::net::UnixListener};

    use super::*;
    use crate::install::facts::gather;

    #[test]
    fn each_fault_on_a_node_is_found() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        let wrong = || {
            let facts = Facts {
                runtime: Some("containerd v2.1.0".into()),
                ..gather(root.path(), &root.path().join("nri"), None)
            };
            let checks = run(&facts).into_iter().filter(|check| check.verdict != Verdict::Fine);
            checks.map(|check| check.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(wrong(), "kernel btf cgroups nri-socket");
        UnixListener::bind(root.path().join("nri")).unwrap();
        write("sys/kernel/sched_ext/root/ops", "temper\n");
        write("sys/kernel/btf/vmlinux", "");
        write("sys/fs/cgroup/cgroup.controllers", "");
        write("etc/nvidia-container-runtime/config.toml", "mode = \"cdi\"\n");
        assert_eq!(wrong(), "");

        write("var/lib/kubelet/cpu_manager_state", r#"{"policyName":"static"}"#);
        write("proc/7/comm", "nri-resource-po\n");
        write("sys/kernel/sched_ext/root/ops", "layered\n");
        write("sys/devices/system/cpu/isolated", "2-3\n");
        write("etc/nvidia-container-runtime/config.toml", "mode = \"legacy\" # not cdi\n");
        assert_eq!(wrong(), "kubelet-policy cpuset-managers schedulers isolcpus gpu-injection");
    }

    #[test]
    fn old_runtimes_are_named() {
        let verdicts =
            ["containerd 1.6.20~ds1", "containerd v1.7.16", "cri-o 1.27.1", "crio 1.28.0"]
                .map(|found| runtime(Some(found)).verdict);
        assert_eq!(verdicts, [Verdict::Failure, Verdict::Warning, Verdict::Failure, Verdict::Fine]);
    }
}
