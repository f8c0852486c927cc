//! Things dying, freezing and filling up while containers come and go: `make test-faults`.

use std::{
    env,
    sync::atomic::{AtomicBool, AtomicU32, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use temper_rig::{ContainerSpec, Guest, Pod, eventually};

use crate::support::{
    BY_HOTPLUG, BY_ITS_PROCESS, await_cpus, expect, expect_cpus, expect_output, expect_unloads,
    expect_unloads_only, note, number, owner, pod,
};

const POOL: &str = "0-1,4-7";

fn setting(name: &str, default: u32) -> Result<u32> {
    Ok(env::var(name).map_or(Ok(default), |count| count.parse())?)
}

/// Starts the plugin and two pods that outlast the test's faults: an owner of one core, and one in
/// the pool.
fn start_lasting_pods(guest: &Guest) -> Result<[Pod; 2]> {
    guest.start_plugin("required")?;
    Ok([
        guest.run_pod(&owner("lasting", "idle", 1000))?,
        guest.run_pod(&pod("open", "normal", "idle", 100))?,
    ])
}

/// Waits until the plugin and the scheduler know only the two lasting pods.
fn await_no_leak(guest: &Guest, [lasting, open]: &[Pod; 2]) -> Result<()> {
    guest.await_scheduler("running")?;
    await_cpus(guest, &[(lasting, "2-3"), (open, POOL)])?;
    eventually(|| {
        let status = guest.status()?;
        let known = status["containers"].as_array().map(Vec::len);
        ensure!(status["sharedCpus"] == POOL && known == Some(2), "a leak: {status}");
        let dump = guest.sh("bpftool -j map dump name memberships")?;
        let folders = guest.sh("find /sys/fs/cgroup -type d -printf '%i\\n'")?;
        let entries: Vec<serde_json::Value> = serde_json::from_str(&dump)?;
        let mut slots = Vec::new();
        for entry in entries.iter().map(|entry| &entry["formatted"]) {
            let id = entry["key"].to_string();
            ensure!(folders.lines().any(|folder| folder == id), "cgroup {id} has gone: {dump}");
            slots.push(number(&entry["value"]["entity"])?);
        }
        // The first three slots are for tasks outside pods, for kernel threads, and for tasks in a
        // pod but in no container.
        slots.retain(|&slot| slot > 2.0);
        ensure!(slots.len() == 2 && slots.iter().all(|&slot| slot < 16.0), "slots {slots:?}");
        Ok(())
    })
}

/// Creates, starts and removes an owner, which must never be given the lasting owner's core.
fn run_one_owner(guest: &Guest, sandbox: &mut Pod, lasting: &Pod) -> Result<()> {
    let container =
        guest.create_container(sandbox, &ContainerSpec::new("idle", 1000).guaranteed())?;
    guest.start_container(&container)?;
    let cpus = guest.effective_cpus(&[lasting.main(), &container])?;
    // It has every CPU if the plugin was down as it was created.
    if cpus[0] != "2-3" || !["4-5", "6-7", "0-7"].contains(&cpus[1].as_str()) {
        return Err(Overlap(cpus).into());
    }
    guest.stop_container(&container)?;
    guest.remove_container(&container)
}

#[derive(Debug, thiserror::Error)]
#[error("the lasting owner and the new one have CPUs {0:?}")]
struct Overlap(Vec<String>);

/// Runs `disrupt` that many times at scattered moments, and repeats `churn` meanwhile. Gives how
/// often `churn` ran.
fn during_churn(
    times: u32,
    disrupt: impl Fn() -> Result<()> + Sync,
    mut churn: impl FnMut() -> Result<()>,
) -> Result<u32> {
    let (done, mut lifecycles) = (AtomicBool::new(false), 0);
    thread::scope(|scope| {
        let disrupter = scope.spawn(|| {
            let turns = (1..=u64::from(times)).take_while(|_| !done.load(Ordering::Relaxed));
            turns
                .map(|turn| thread::sleep(Duration::from_millis(turn * 1871 % 3000)))
                .try_for_each(|()| disrupt())
        });
        while !disrupter.is_finished() {
            churn().inspect_err(|_| done.store(true, Ordering::Relaxed))?;
            lifecycles += 1;
        }
        disrupter.join().map_err(|_| anyhow!("the disrupter panicked"))?.map(|()| lifecycles)
    })
}

pub fn kills_during_churn_fail_nothing_and_leak_nothing(guest: &Guest) -> Result<()> {
    let (pods, kills) = (start_lasting_pods(guest)?, setting("TEMPER_KILLS", 200)?);
    let mut sandbox = guest.create_sandbox(&owner("churn", "idle", 1000))?;
    let synchronized = || guest.sh("grep -c 'synchronized with' /var/log/temper.log");
    let before: f64 = synchronized()?.parse()?;
    let restart = "systemctl kill -s KILL temper; systemctl restart temper";
    let lifecycles = during_churn(
        kills,
        || guest.sh(restart).map(drop),
        || run_one_owner(guest, &mut sandbox, &pods[0]),
    )?;
    note(format!("{lifecycles} containers lived through it"));
    expect("processes that synchronized", synchronized()?.parse::<f64>()? - before, 1.0..)?;
    guest.discard(&sandbox)?;
    await_no_leak(guest, &pods)?;
    expect_unloads_only(guest, BY_ITS_PROCESS)
}

pub fn the_maps_hold_only_live_containers(guest: &Guest) -> Result<()> {
    let (pods, lifecycles) = (start_lasting_pods(guest)?, setting("TEMPER_GUEST_LIFECYCLES", 500)?);
    let begun = AtomicU32::new(0);
    let churn = |name: &str| {
        let mut sandbox = guest.create_sandbox(&owner(name, "idle", 1000))?;
        while begun.fetch_add(1, Ordering::Relaxed) < lifecycles {
            run_one_owner(guest, &mut sandbox, &pods[0])?;
        }
        guest.discard(&sandbox)
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| churn("other"));
        churn("one").and(other.join().map_err(|_| anyhow!("the churn panicked"))?)
    })?;
    await_no_leak(guest, &pods)
}

pub fn a_dying_runtime_leaks_no_core(guest: &Guest) -> Result<()> {
    let pods = start_lasting_pods(guest)?;
    let mut sandbox = guest.create_sandbox(&owner("churn", "idle", 1000))?;
    let kill = || {
        guest.sh("systemctl kill --kill-whom=main -s KILL containerd")?;
        guest.restart_containerd()
    };
    // Calls fail while containerd is down, which is no fault of the plugin's.
    let churn = || match run_one_owner(guest, &mut sandbox, &pods[0]) {
        Err(error) if error.is::<Overlap>() => Err(error),
        Err(_) => eventually(|| guest.empty_pod(&sandbox.id)).map(drop),
        Ok(()) => Ok(()),
    };
    during_churn(8, kill, churn)?;
    eventually(|| guest.discard(&sandbox))?;
    await_no_leak(guest, &pods)
}

pub fn a_frozen_plugin_is_dropped_and_comes_back(guest: &Guest) -> Result<()> {
    let [lasting, open] = start_lasting_pods(guest)?;
    guest.sh("systemctl kill -s STOP temper")?;
    let late = guest.run_pod(&pod("late", "normal", "idle", 100));
    guest.sh("systemctl kill -s CONT temper")?;
    await_cpus(guest, &[(&lasting, "2-3"), (&open, POOL), (&late?, POOL)])
}

pub fn a_removed_socket_is_waited_for(guest: &Guest) -> Result<()> {
    let pods = start_lasting_pods(guest)?;
    guest.sh("rm /var/run/nri/nri.sock")?;
    let connected = guest.run_pod(&pod("connected", "normal", "idle", 100))?;
    expect_cpus(guest, &[(&connected, POOL)])?;

    guest.sh("systemctl restart temper")?;
    eventually(|| expect_output(guest, "temper status", "waiting for /var/run/nri/nri.sock"))?;
    let missed = guest.run_pod(&pod("missed", "normal", "idle", 100))?;
    guest.restart_containerd()?;
    await_cpus(guest, &[(&pods[0], "2-3"), (&missed, POOL)])?;
    expect_unloads(guest, &[BY_ITS_PROCESS])
}

pub fn a_full_disk_stops_nothing(guest: &Guest) -> Result<()> {
    guest.sh("touch /var/log/temper.log; mkdir -p /run/temper; mount -t tmpfs -o size=16k full /run/temper; cd /run/temper
         touch log; mount --bind log /var/log/temper.log; ! cat /dev/zero >filler 2>/dev/null")?;
    await_no_leak(guest, &start_lasting_pods(guest)?)?;
    guest.sh("[ ! -s /var/log/temper.log ]").map(drop)
}

pub fn flapping_cpus_end_with_the_scheduler_running(guest: &Guest) -> Result<()> {
    let pods = start_lasting_pods(guest)?;
    guest.sh(&pods[1].main().background_command("latency 9999 2000 500"))?;
    guest.sh("for online in 0 1 0 1 0 1; do for cpu in 4 5 6 7; do
           echo $online >/sys/devices/system/cpu/cpu$cpu/online; sleep 0.1
         done; done")?;
    await_no_leak(guest, &pods)?;
    // Hotplug ejects any scheduler.
    expect_unloads_only(guest, BY_HOTPLUG)
}

pub fn a_real_time_hog_strands_no_thread_that_can_move(guest: &Guest) -> Result<()> {
    let pods = guest.run_pods(&[
        pod("pinned", "normal", "spin 1 --pin 1", 100),
        pod("free", "normal", "spin 2", 100),
    ])?;
    // The status of `timeout` shows that the hog lasted.
    let hog = "timeout 10 chrt -f 40 taskset -c 1 load spin 1 || [ $? = 124 ]";
    let times = thread::scope(|scope| {
        let hog = scope.spawn(|| guest.sh(hog));
        let times = guest.probe(pods[1].main(), "work 8 0 0 0 0");
        hog.join().map_err(|_| anyhow!("the hog panicked"))?.and(times)
    })?;
    let least = times.iter().step_by(2).copied().fold(f64::MAX, f64::min);
    expect("the least that a free thread got, ms", least, 300.0..)
}
