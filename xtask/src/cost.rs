//! `make bench-cost`: what the plugin itself costs a node, by the clock of a lockstep guest.

use anyhow::{Context, Result};
use temper_rig::{ContainerSpec, Guest, Machine, Payload, PodSpec, Snapshot, source_file};

use crate::terminal::{step, table};

/// The CPU time, in milliseconds, that the whole node spends on starting a container of one CPU, and
/// then on removing it.
fn cost_of_a_container(guest: &Guest, tier: &str) -> Result<[f64; 2]> {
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
    Ok([started - before, used_ms()? - started].map(|used| used - (before - first)))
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
    let pod = |number| PodSpec {
        name: format!("pod-{number}"),
        containers: vec![ContainerSpec::new("idle", 10); 5],
        ..PodSpec::default()
    };
    step("starting 100 containers", || guest.run_pods(&(0..20).map(pod).collect::<Vec<_>>()))?;
    let without = cost_of_a_container(guest, "normal")?;
    guest.write("/etc/temper/config.yaml", "metricsAddress: 127.0.0.1:9477")?;
    step("starting the plugin", || guest.start_plugin("required"))?;
    let (millicores, megabytes) = step("watching it for a minute", || steady_cost(guest))?;
    let plain = cost_of_a_container(guest, "normal")?;
    let owner = step("starting an owner", || cost_of_a_container(guest, "critical"))?;

    let costs = [
        ("Any, without the plugin", without),
        ("One that owns no core", plain),
        ("An owner", owner),
    ];
    let rows = costs
        .map(|(what, [start, end])| vec![what.into(), format!("{start:.0}"), format!("{end:.0}")]);
    Ok(format!(
        "Beside 100 idle containers, the plugin uses {millicores:.1}m of CPU and {megabytes:.0} MB.\n\n{}\n\nMeasured on: {}.",
        table(&["The node's CPU time for a container, ms", "Start", "Removal"], rows),
        guest.provenance()?
    ))
}

pub fn run() -> Result<()> {
    let payload = Payload::new(&source_file("dist/temper"), Vec::new())?;
    let booted = Snapshot::booted(&Machine::lockstep("newest", 2, 1), &payload)?;
    booted.run("cost", measure).map(|report| println!("{report}"))
}
