//! The plugin and the runtime dying or freezing while containers come and go.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use temper_rig::{Guest, eventually};

use crate::support::{await_cpus, expect, owner, pod};

pub fn kills_during_churn_fail_nothing_and_leak_nothing(guest: &Guest) -> Result<()> {
    let kills: u64 = env::var("TEMPER_KILLS").map_or(Ok(3), |count| count.parse())?;
    guest.start_plugin("required")?;
    let pods = [
        guest.run_pod(&owner("keeper", "idle", 1000))?,
        guest.run_pod(&pod("open", "normal", "idle", 100))?,
    ];
    let done = AtomicBool::new(false);
    let kill = |turn: u64| {
        thread::sleep(Duration::from_millis(turn * 1871 % 3000));
        guest.kill_plugin()?;
        guest.sh("systemctl start temper").map(drop)
    };
    let lives = thread::scope(|scope| {
        let killer = scope.spawn(|| {
            let result = (1..=kills).try_for_each(kill);
            done.store(true, Ordering::Relaxed);
            result
        });
        let mut lives = 0;
        while !done.load(Ordering::Relaxed) {
            guest.remove_pod(&guest.run_pod(&owner("churn", "idle", 1000))?.id)?;
            ensure!(
                guest.effective_cpus(&[pods[0].main()])? == ["2-3"],
                "the keeper lost its core"
            );
            lives += 1;
        }
        killer.join().map_err(|_| anyhow!("the killer panicked"))?.map(|()| lives)
    })?;
    expect("containers that lived through it", lives.into(), 1.0..)?;

    // Frozen past NRI's deadline, it is dropped by the runtime, and has to find its way back.
    guest.await_scheduler("running")?;
    guest.sh("systemctl kill -s STOP temper")?;
    let late = guest.run_pod(&pod("late", "normal", "idle", 100));
    guest.sh("systemctl kill -s CONT temper")?;
    await_cpus(guest, &[(&pods[0], "2-3"), (&pods[1], "0-1,4-7"), (&late?, "0-1,4-7")])?;

    // Three containers, their pods and the kubelet's root, beside what other cases left to systemd.
    eventually(|| {
        let entries = guest.sh("bpftool map dump name cgroup_groups | grep -c '\"key\"'")?;
        let slices = guest.sh("find /sys/fs/cgroup -type d -name 'kubepods*.slice' | wc -l")?;
        ensure!(
            entries.parse::<u32>()? == 7 + slices.parse::<u32>()?,
            "the scheduler has {entries} cgroups"
        );
        Ok(())
    })
}
