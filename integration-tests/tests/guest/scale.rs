//! The scheduler's limit on groups: part of `make test-kernels`.

use anyhow::Result;
use temper_rig::{Guest, eventually};

use crate::support::{expect, expect_output};

pub fn thousands_of_groups_work_and_too_many_fall_back(guest: &Guest) -> Result<()> {
    const CROWD: &str = "/sys/fs/cgroup/crowd";
    let add = |names: &str| {
        guest.sh(&format!(
            "cd {CROWD}; mkdir {names}; for group in {names}; do echo 20000 >$group/cpu.max; done"
        ))
    };
    guest.stop_plugin()?;
    guest.sh(&format!("mkdir {CROWD}; echo +cpu >{CROWD}/cgroup.subtree_control"))?;
    add("{1..4200}")?;
    guest.start_plugin("required")?;
    guest.sh(&format!(
        "(echo $BASHPID >{CROWD}/999/cgroup.procs; exec load spin 2) </dev/null >/dev/null 2>&1 &"
    ))?;
    expect(
        "a limit of 200m among 4,200, m",
        guest.usage(&[&format!("{CROWD}/999")], 4)?[0],
        150.0..250.0,
    )?;

    add("{4201..8200}")?;
    eventually(|| expect_output(guest, "temper status", "fallback: the scheduler handles 8192"))?;
    guest.stop_plugin()?;
    guest.sh(&format!("echo 1 >{CROWD}/cgroup.kill; sleep 2; rmdir {CROWD}/*/ {CROWD}")).map(drop)
}
