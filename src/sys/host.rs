//! Files on the node that several commands read. Functions take the root, so tests need no node.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub const RUN_DIR: &str = "/run/temper";
pub const NRI_SOCKET: &str = "/var/run/nri/nri.sock";
const LASTING_DIR: &str = "/var/lib/temper";
const KUBELET_STATE: &str = "var/lib/kubelet/cpu_manager_state";

/// Safe mode is on while this exists. It outlasts a reboot, unless the run folder is a user's own.
pub fn safe_mode_marker(run_dir: &Path) -> PathBuf {
    if run_dir == RUN_DIR { Path::new(LASTING_DIR) } else { run_dir }.join("safe-mode")
}

pub fn kubelet_cpu_policy(root: &Path) -> Option<String> {
    let state: serde_json::Value =
        serde_json::from_slice(&fs::read(root.join(KUBELET_STATE)).ok()?).ok()?;
    Some(state.get("policyName")?.as_str()?.to_owned())
}
