//! The scheduler's limits on groups and CPUs: part of `make test-kernels`.

use anyhow::Result;
use temper_rig::{Guest, eventually};

use crate::support::{BY_ITS_PROCESS, expect_near, expect_output, expect_unloads};

pub fn thousands_of_groups_work_and_too_many_fall_back(guest: &Guest) -> Result<()> {
    const CROWD: &str = "/sys/fs/cgroup/crowd";
    let add = |names: &str| {
        guest.sh(&format!(
            "cd {CROWD}; mkdir {names}; for group in {names}; do echo 20000 >$group/cpu.max; done"
        ))
    };
    guest.sh(&format!("mkdir {CROWD}; echo +cpu >{CROWD}/cgroup.subtree_control"))?;
    add("{1..4200}")?;
    guest.start_plugin("required")?;
    guest.sh(&format!(
        "(echo $BASHPID >{CROWD}/999/cgroup.procs; exec load spin 2) </dev/null >/dev/null 2>&1 &"
    ))?;
    expect_near(
        "a limit of 200m among 4,200, m",
        guest.usage(&[&format!("{CROWD}/999")], 4)?[0],
        200.0,
    )?;

    add("{4201..8200}")?;
    eventually(|| expect_output(guest, "temper status", "fallback: the scheduler handles 8192"))?;
    expect_unloads(guest, &[BY_ITS_PROCESS])
}

/// The verifier sees a machine's size as constants. With no runtime, nothing is ever attached.
pub fn the_verifier_accepts_the_largest_machines(guest: &Guest) -> Result<()> {
    let start = |cpus: u32, shape: &str| {
        guest.sh(&format!(
            "echo 0-{} >/tmp/online
             systemd-run -q --collect -u large -p BindPaths=/tmp/online:/sys/devices/system/cpu/online \\
               temper run --nri-socket /tmp/none --topology 'synthetic:{shape}'",
            cpus - 1
        ))
    };
    let await_programs = |test: &str| {
        eventually(|| {
            guest.sh(&format!("{test} bpftool prog list | grep -q 'name kick_every_cpu'"))
        })
    };
    for shape in ["package:2 numa:2 l3:4 core:32 pu:2", "numa:8 l3:8 core:4 pu:4"] {
        await_programs("!")?;
        start(1024, shape)?;
        await_programs("")?;
        guest.sh("systemctl stop large")?;
    }
    start(1026, "core:513 pu:2")?;
    eventually(|| guest.sh("temper status | grep 'fallback: .*1024'"))?;
    guest.sh("systemctl stop large").map(drop)
}
