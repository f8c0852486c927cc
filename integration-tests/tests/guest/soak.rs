//! Everything at once, for a long time.

use std::{
    env,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use temper_rig::{Container, ContainerSpec, Guest};

use crate::support::{expect, expect_cpus, mains, note, owner, pod};

const SHORT_FORM_SECONDS: u64 = 30;
/// So that an owner and a limited pod both come and go, however slow the host is.
const LEAST_ROUNDS: usize = 2;
const KHUGEPAGED_REST: &str = "/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs";

/// Each runs until it is killed: in a pod, or outside.
const STORMS: [(&str, bool); 5] = [
    ("stress-ng --fork 1 --yield 1 --affinity 1", true),
    ("stress-ng --hdd 1 --hdd-bytes 8M --hdd-opts fsync --temp-path /var/tmp", true),
    ("stress-ng --sock 1", true),
    ("taskset -c 1 load spin 1", false),
    // Real time for two seconds in ten, held back only by the kernel's own throttle.
    (
        "sh -c 'while sleep 8; do timeout 2 chrt -f 40 taskset -c 1 sh -c \"while :; do :; done\"; done'",
        false,
    ),
];

/// Each container's CPU time so far, in microseconds.
fn cpu_times(guest: &Guest, containers: &[&Container]) -> Result<Vec<u64>> {
    let files: Vec<_> = containers.iter().map(|it| format!("{}/cpu.stat", it.cgroup)).collect();
    let times = guest.sh(&format!("sed -n 's/^usage_usec //p' {}", files.join(" ")))?;
    times.lines().map(|line| Ok(line.parse()?)).collect()
}

pub fn nothing_stalls(guest: &Guest) -> Result<()> {
    let seconds = env::var("TEMPER_SOAK_SECONDS")
        .map_or(Ok(SHORT_FORM_SECONDS), |seconds| seconds.parse())?;
    let specs = [
        pod("crowd", "background", "spin 1000 --after /run/load/go", 75),
        ContainerSpec::new("spin 500 --after /run/load/go", 10)
            .limit(1000)
            .in_pod("throttled", "normal"),
        pod("yielding", "low", "spin 8 --yields --after /run/load/go", 100),
        pod("pinned", "normal", "spin 2 --pin 0 --after /run/load/go", 100),
    ];
    let pods = guest.run_pods(&specs)?;
    for (pod, threads) in pods.iter().zip([1000, 500]) {
        guest.sh(&format!(
            "until [ $(wc -l <{}/cgroup.threads) -gt {threads} ]; do sleep 1; done",
            pod.main().cgroup
        ))?;
    }
    guest.resize(&pods[1], 10, Some(10))?;
    let hog = guest.run_pod(&pod("hog", "high", "spin 2 --after /run/load/go", 100))?;
    guest.sh("bpftool prog loadall /payload/waits.bpf.o /sys/fs/bpf/waits autoattach")?;
    guest.start_spinners()?;
    // It runs at nice 19 with locks held, and by default only every ten seconds.
    guest.sh(&format!("echo 1000 >{KHUGEPAGED_REST} || true"))?;
    for (number, (storm, in_pod)) in STORMS.into_iter().enumerate() {
        let enter = if in_pod {
            format!("echo $$ >{}/cgroup.procs;", hog.main().cgroup)
        } else {
            String::new()
        };
        guest.write(&format!("/tmp/storm{number}"), &format!("{enter} exec {storm}"))?;
        guest.sh(&format!(
            "systemd-run -q --collect -u storm{number} -p KillSignal=KILL sh /tmp/storm{number}"
        ))?;
    }

    let containers = [mains(&pods), vec![hog.main()]].concat();
    let (began, times_before) = (Instant::now(), cpu_times(guest, &containers)?);
    let mut rounds = 0;
    while rounds < LEAST_ROUNDS || began.elapsed() < Duration::from_secs(seconds) {
        // An owner moves the fence and rewrites every cpuset, as it comes and again as it goes.
        let newcomer = match rounds % 8 {
            0 => owner("churn", "spin 2", 1000),
            4 => owner("churn", "latency 9999 10000 2000", 1000).annotate("lend-idle", "true"),
            _ => ContainerSpec::new("spin 8", 200).limit(300).in_pod("churn", "normal"),
        };
        let newcomer = guest.run_pod(&newcomer)?;
        if rounds % 4 == 0 {
            expect_cpus(guest, &[(&newcomer, "1"), (&hog, "0")])?;
        }
        guest.resize(&hog, [100, 400][rounds % 2], Some([2000, 1500][rounds % 2]))?;
        guest.discard(&newcomer)?;
        rounds += 1;
    }
    note(format!("{rounds} rounds of churn in {:.0?}", began.elapsed()));
    let times = cpu_times(guest, &containers)?;
    let all_ran = times.iter().zip(&times_before).all(|(now, before)| now > before);
    ensure!(all_ran, "a container never ran: CPU times went from {times_before:?} to {times:?}");
    guest.sh("for storm in storm{0..4}; do systemctl is-active -q $storm; done")?;
    guest.sh("pkill -KILL stress-ng; systemctl stop storm4")?;

    // The state alone would not show a scheduler that was ejected and has come back.
    let scheduler = guest.status()?["scheduler"].take();
    ensure!(
        scheduler["state"] == "running" && scheduler["loads"] == 1,
        "the scheduler is {scheduler}"
    );
    // A wait is recorded when it ends, and every thread has to run to exit.
    guest.remove_all_pods()?;
    let dump = guest.sh("bpftool -j map dump name waits.bss; rm -r /sys/fs/bpf/waits")?;
    let dump: serde_json::Value = serde_json::from_str(&dump)?;
    let longest =
        dump[0]["formatted"]["value"][".bss"][0]["longest_ms"].as_f64().context(dump.clone())?;
    // The real-time storm keeps pinned threads waiting for a second, so less means a blind probe.
    expect("the longest wait of a runnable thread, s", longest / 1000.0, 1.0..=10.0)
}
