//! The scheduler's limits on groups and CPUs, and the tracer's: part of `make test-kernels`.

use anyhow::Result;
use temper_rig::{Guest, eventually};

use crate::support::{
    BY_ITS_PROCESS, expect, expect_finding, expect_near, expect_output, expect_unloads, note, pod,
};

pub fn thousands_of_limits_work_and_too_many_fall_back(guest: &Guest) -> Result<()> {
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

/// The longer windows hold one whole cycle of a sample and its pause.
pub fn tracing_hardly_slows_ping_pong(guest: &Guest) -> Result<()> {
    let ping_pong = guest.run_pod(&pod("ping-pong", "normal", "idle", 500))?;
    let rate = |window: &str| {
        let start = ping_pong.main().background_command("ping-pong 1");
        let printed = guest.sh(&format!(
            "taskset -pc 1 $$ >/dev/null; {start} pair=$!; taskset -pc 0 $$ >/dev/null
             sleep 0.3; : >/run/load/progress; {window} >/dev/null; kill $pair
             awk 'NR == 1 {{ began = $1; next }} {{ units += $4; ended = $1 }} END {{ print units / (ended - began) * 1e9 }}' /run/load/progress"
        ))?;
        anyhow::Ok(printed.parse::<f64>()?)
    };
    let start = |flags: &str| {
        guest.launch_plugin(&format!("required{flags}"))?;
        guest.await_scheduler("running")
    };
    start(" --no-tracing")?;
    let untraced = rate("sleep 5.3")?;
    note(format!("round trips a second without tracing: {untraced:.0}"));
    start("")?;
    eventually(|| guest.sh("bpftool link | grep sched_wakeup"))?;
    let slowed = |rate: f64| 100.0 * (1.0 - rate / untraced);
    let watched = rate("temper explain ping-pong --seconds 1")?;
    expect("% slower while `explain` watches", slowed(watched), 1.0..30.0)?;
    expect("% slower otherwise", slowed(rate("sleep 5.3")?), ..2.0)?;
    expect_unloads(guest, &[BY_ITS_PROCESS])
}

/// Threads in cgroups of their own stand in for containers, which the emulator starts too slowly.
pub fn tracing_stays_bounded_among_a_thousand_cgroups(guest: &Guest) -> Result<()> {
    guest.write("/etc/temper/config.yaml", "mode: observe")?;
    guest.launch_plugin("auto")?;
    guest.run_pod(&pod("web", "normal", "spin 2", 2000))?;
    eventually(|| guest.sh("bpftool link | grep sched_wakeup"))?;
    let megabytes = || {
        guest.explain("web", 4)?;
        anyhow::Ok(
            guest
                .sh("awk '/VmRSS/ { print $2 / 1024 }' /proc/$(pidof temper)/status")?
                .parse::<f64>()?,
        )
    };
    let before = megabytes()?;
    guest.sh(
        "mkdir -p /sys/fs/cgroup/crowd/{1..1000}; cd /sys/fs/cgroup/crowd
         for group in {1..1000}; do echo threaded >$group/cgroup.type; done
         mkfifo /tmp/go; (echo $BASHPID >cgroup.procs; exec load spin 1000 --after /tmp/go) </dev/null >/dev/null 2>&1 &
         until [ $(wc -l <cgroup.threads) -gt 1000 ]; do sleep 0.5; done
         for tid in $(<cgroup.threads); do echo $tid >$((group++ % 1000 + 1))/cgroup.threads; done
         exec 3>/tmp/go",
    )?;
    expect("MiB that the plugin grew by", megabytes()? - before, ..8.0)?;
    let observed = guest.explain("web", 2)?;
    expect_finding(&observed, "waits-for-neighbours")?;
    note(&observed["losses"]["causes"]);
    note(guest.sh("bpftool map show name charges | grep -o 'max_entries.*'")?);
    expect("causes", observed["losses"]["causes"].as_array().map_or(0, Vec::len) as f64, 1.0..=4.0)
}

/// A node that switches often is only sampled, and the counters must come out the same.
pub fn the_metrics_are_right_from_samples(guest: &Guest) -> Result<()> {
    guest.write("/etc/temper/config.yaml", "metricsAddress: 127.0.0.1:9477\nmode: observe")?;
    guest.launch_plugin("auto")?;
    let pinned = |cpu, load| format!("/usr/bin/taskset -c {cpu} /usr/local/bin/load {load}");
    guest.run_pods(&[
        pod("web", "normal", &pinned(0, "spin 1"), 1000),
        pod("noise", "normal", &pinned(0, "spin 1"), 1000),
        // Each of its wake-ups is two switches.
        pod("chatty", "normal", &pinned(1, "latency 9999 250 20"), 100),
    ])?;
    let series = r#"temper_container_lost_cpus{namespace="test",pod="web",container="c0",cause="test/noise/c0"}"#;
    let fetch = "busybox wget -qO- 127.0.0.1:9477/metrics";
    eventually(|| expect_output(guest, fetch, series))?;
    // The round that this was first seen in may have begun before all three did.
    let first = guest.sh(&format!("{fetch} | grep -F '{series}'"))?;
    let later = guest.sh(&format!(
        "while {fetch} | grep -qxF '{first}'; do sleep 1; done; {fetch} | grep -F '{series}'"
    ))?;
    expect("CPUs lost to the neighbour", later[series.len()..].trim().parse()?, 0.42..0.55)?;
    let attached =
        "for i in $(seq 20); do bpftool link | grep -c sched_wakeup || true; sleep 0.5; done";
    let attached = guest.sh(attached)?.lines().filter(|count| *count != "0").count();
    expect("of 20 looks, those that found it attached", attached as f64, ..=8.0)
}
