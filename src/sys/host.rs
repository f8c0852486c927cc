//! Files on the node that belong to no container.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use procfs_core::{CpuTime, ExplicitSystemInfo, FromReadSI, KernelStats};
use rustix::param::clock_ticks_per_second;

use super::hwloc::online_cpus;

/// The default run folder, for the checkpoint, the lock and the admin socket.
pub const RUN_DIR: &str = "/run/temper";
/// Where containerd and CRI-O listen for plugins by default.
pub const NRI_SOCKET: &str = "/var/run/nri/nri.sock";
const LASTING_DIR: &str = "/var/lib/temper";
const KUBELET_STATE: &str = "var/lib/kubelet/cpu_manager_state";

/// Returns the file whose existence turns safe mode on. It outlasts a reboot, unless the run folder
/// is a user's own.
pub fn safe_mode_marker(run_dir: &Path) -> PathBuf {
    if run_dir == RUN_DIR { Path::new(LASTING_DIR) } else { run_dir }.join("safe-mode")
}

/// Returns the name of the kubelet's CPU manager policy, from its checkpoint below `root`.
pub fn kubelet_cpu_policy(root: &Path) -> Option<String> {
    let state: serde_json::Value =
        serde_json::from_slice(&fs::read(root.join(KUBELET_STATE)).ok()?).ok()?;
    Some(state.get("policyName")?.as_str()?.to_owned())
}

/// Returns the busy time of each online CPU since boot. Compare it with a clock and not with the idle
/// time, which the kernel can fail to count on a CPU where sched_ext holds a throttled task back.
pub fn busy_times() -> BTreeMap<usize, Duration> {
    let times = |time: CpuTime| {
        let others = [time.irq, time.softirq, time.steal].into_iter().flatten().sum::<u64>();
        let busy = time.user + time.nice + time.system + others;
        Duration::from_millis(busy * 1000 / clock_ticks_per_second().max(1))
    };
    // The parser needs these only for conversions that are not used here.
    let unused = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: 1,
        page_size: 1,
        is_little_endian: true,
    };
    let listed = KernelStats::from_file("/proc/stat", &unused).map(|stats| stats.cpu_time);
    // The parser drops the CPUs' numbers. The file has a line for each online CPU, in order.
    online_cpus().unwrap_or_default().iter().zip(listed.into_iter().flatten().map(times)).collect()
}
