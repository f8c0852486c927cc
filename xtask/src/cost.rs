//! `make bench-cost`: what the plugin itself costs a node, by the clock of a lockstep guest.

use std::thread;

use anyhow::{Context, Result, ensure};
use temper_rig::{
    ContainerSpec, Guest, Machine, Payload, PodSpec, Snapshot, eventually, source_file,
};

use crate::terminal::{step, table};

/// Each figure is the median of this many, because containerd's garbage collection can move one.
const SAMPLES: usize = 9;
/// The pods of the saved guest are numbered from here, and those that are measured from 0.
const FIRST_UID: u32 = 0xf000;

/// In milliseconds: how long a container takes to start, and the CPU time that the whole node spends
/// on starting it and on killing and removing it.
type Cost = [f64; 3];

/// Adds up the time that containerd's last CreateContainer and StartContainer calls took, by its log.
const START_TIME: &str = r#"journalctl -u containerd -n 60 -o short-unix | awk '
    /"CreateContainer / { if (/ returns /) create = $1 - began; else began = $1 }
    /"StartContainer / { if (/ returns /) start = $1 - began; else began = $1 }
    END { print (create + start) * 1000 }'"#;

fn cost_of_a_container(guest: &Guest, tier: &str) -> Result<Cost> {
    let used_ms = || -> Result<f64> {
        Ok(guest.sh("awk '/usage_usec/ { print $2 / 1000 }' /sys/fs/cgroup/cpu.stat")?.parse()?)
    };
    let spec = ContainerSpec::new("idle", 1000).guaranteed();
    let mut sandbox = guest.create_sandbox(&spec.clone().in_pod(tier, tier))?;
    // Reading the counter takes a login, whose own cost the first two readings show.
    let [first, before] = [used_ms()?, used_ms()?];
    let container = guest.create_container(&mut sandbox, &spec)?;
    guest.start_container(&container)?;
    let started = used_ms()?;
    guest.remove_container(&container)?;
    let [start, end] = [started - before, used_ms()? - started].map(|used| used - (before - first));
    let start_time: f64 = guest.sh(START_TIME)?.parse()?;
    ensure!(start_time > 0.0, "containerd's log does not show the start");
    guest.discard(&sandbox)?;
    Ok([start_time, start, end])
}

/// The same while the runtime waits out the grace period of a neighbour. That is its container's
/// first process and has no handler for SIGTERM, so it ignores the signal.
fn cost_beside_a_stopping_neighbour(guest: &Guest, tier: &str) -> Result<Cost> {
    let neighbour = guest.run_pod(&ContainerSpec::new("idle", 10).in_pod("stubborn", "normal"))?;
    let container = neighbour.main();
    let cost = thread::scope(|scope| {
        let stopping = scope.spawn(|| guest.stop_container_within(container, 3600));
        let was_signalled =
            format!("journalctl -u containerd -n 20 | grep -q '{}.* with signal'", container.id);
        let cost =
            eventually(|| guest.sh(&was_signalled)).and_then(|_| cost_of_a_container(guest, tier));
        let was_stopping = !stopping.is_finished();
        guest.stop_container(container)?;
        ensure!(was_stopping, "the neighbour's grace period ended too soon");
        cost
    })?;
    guest.discard(&neighbour).map(|()| cost)
}

fn median(sample: impl Fn() -> Result<Cost>) -> Result<Cost> {
    let mut samples = (0..SAMPLES).map(|_| sample()).collect::<Result<Vec<_>>>()?;
    Ok([0, 1, 2].map(|figure| {
        samples.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        samples[SAMPLES / 2][figure]
    }))
}

/// In millicores and megabytes, over a minute with a scrape every 15 s.
fn steady_cost(guest: &Guest) -> Result<(f64, f64)> {
    let figures = guest.sh(
        "for _ in 1 2 3 4; do sleep 7; busybox wget -qO /dev/null 127.0.0.1:9477/metrics; sleep 8; done &
         load usage 60 /sys/fs/cgroup/system.slice/temper.service; wait $!
         awk '/VmRSS/ { print $2 * 1024 / 1e6 }' /proc/$(pidof temper)/status",
    )?;
    let (cpu, memory) = figures.split_once('\n').context("a figure is missing")?;
    Ok((cpu.parse()?, memory.parse()?))
}

fn measure(guest: &Guest) -> Result<String> {
    let without = median(|| cost_of_a_container(guest, "normal"))?;
    guest.write("/etc/temper/config.yaml", "metricsAddress: 127.0.0.1:9477")?;
    step("starting the plugin", || guest.start_plugin("required"))?;
    let (millicores, megabytes) = step("watching it for a minute", || steady_cost(guest))?;
    let plain = median(|| cost_of_a_container(guest, "normal"))?;
    let owner = step("starting owners", || median(|| cost_of_a_container(guest, "critical")))?;
    let beside_one_stopping = |tier| {
        step("starting beside a neighbour that ignores SIGTERM", || {
            median(|| cost_beside_a_stopping_neighbour(guest, tier))
        })
    };

    let costs = [
        ("Any, without the plugin", without),
        ("One that owns no core", plain),
        ("An owner", owner),
        ("No core, while a neighbour ignores SIGTERM", beside_one_stopping("normal")?),
        ("An owner, while a neighbour ignores SIGTERM", beside_one_stopping("critical")?),
    ];
    let rows = costs.map(|(what, cost)| {
        [what.into()].into_iter().chain(cost.map(|it| format!("{it:.0}"))).collect::<Vec<_>>()
    });
    Ok(format!(
        "Beside 100 idle containers, the plugin uses {millicores:.2}m of CPU and {megabytes:.0} MB.\n\n{}\n\nMeasured on: {}.",
        table(
            &[
                "Container",
                "Time to start, ms",
                "The node's CPU time to start it",
                "To kill and remove it"
            ],
            rows
        ),
        guest.provenance()?
    ))
}

pub fn run() -> Result<()> {
    let payload = Payload::new(&source_file("dist/temper"), Vec::new())?;
    let booted = Snapshot::booted(&Machine::lockstep("newest", 2, 1), &payload)?;
    let pod = |number| PodSpec {
        name: format!("pod-{number}"),
        uid: Some(FIRST_UID + number),
        containers: vec![ContainerSpec::new("idle", 10); 5],
        ..PodSpec::default()
    };
    let pods: Vec<_> = (0..20).map(pod).collect();
    let crowded = booted.after("a-hundred-containers", &pods, |guest| {
        step("starting 100 containers", || guest.run_pods(&pods)).map(drop)
    })?;
    crowded.run("cost", measure).map(|report| println!("{report}"))
}
