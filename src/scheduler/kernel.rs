//! What the kernel says about sched_ext.

use std::{fs, path::Path};

use crate::sys::cgroup;

const SCHED_EXT: &str = "/sys/kernel/sched_ext";

fn read(name: &str) -> Option<String> {
    Some(fs::read_to_string(Path::new(SCHED_EXT).join(name)).ok()?.trim().to_owned())
}

/// Why no scheduler can ever load here, with the fix.
pub fn check_support() -> Result<(), String> {
    if !Path::new(SCHED_EXT).exists() {
        Err("this kernel has no sched_ext; use 6.12 or later, built with CONFIG_SCHED_CLASS_EXT"
            .into())
    } else if !Path::new("/sys/kernel/btf/vmlinux").exists() {
        Err("this kernel has no BTF; use one built with CONFIG_DEBUG_INFO_BTF".into())
    } else if !cgroup::is_v2(Path::new(cgroup::ROOT)) {
        Err("this node has cgroup v1, where only cpusets work; boot it with cgroup v2".into())
    } else {
        Ok(())
    }
}

/// The name of the scheduler that has the kernel, if one has. Empty while it comes or goes.
pub fn holder() -> Option<String> {
    read("state").filter(|state| state != "disabled").map(|_| read("root/ops").unwrap_or_default())
}

pub fn hotplug_sequence() -> u64 {
    read("hotplug_seq").and_then(|text| text.parse().ok()).unwrap_or(0)
}

pub fn isolates_cpus() -> bool {
    fs::read_to_string("/sys/devices/system/cpu/isolated").is_ok_and(|cpus| !cpus.trim().is_empty())
}
