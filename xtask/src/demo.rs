//! `make demo`: what a critical pod is given, and what a tier is worth against noisy neighbours.

use anyhow::Result;
use temper_rig::{ContainerSpec, Guest, Machine, Payload, Snapshot};

use crate::terminal::{step, table};

const NEIGHBOURS: usize = 8;
const FIGURES: [&str; 4] = [
    "the workload's CPU (millicores)",
    "its work (thousand units a second)",
    "its wake-up p99 (µs)",
    "the neighbours' CPU (millicores)",
];

pub fn run() -> Result<()> {
    let payload = Payload::of_this_build()?;
    let show = |machine: Machine, part: fn(&Guest) -> Result<String>| {
        let booting = format!("booting a guest with {} CPUs", machine.cpus());
        let booted = step(&booting, || Snapshot::booted(&machine, &payload))?;
        booted.run("demo", part).map(|text| println!("\n{text}\n"))
    };
    show(Machine::lockstep("newest", 4, 2), show_placement)?;
    show(Machine::lockstep("newest", 2, 1), compare)
}

fn show_placement(guest: &Guest) -> Result<String> {
    step("starting the plugin", || guest.start_plugin("required"))?;
    let web = step("starting two pods through containerd", || {
        let web = guest.run_pod(&ContainerSpec::new("idle", 500).in_pod("web", "normal"))?;
        guest.run_pod(
            &ContainerSpec::new("idle", 3000).guaranteed().in_pod("inference", "critical"),
        )?;
        Ok(web)
    })?;
    Ok(format!(
        "1. A critical pod asks for 3 CPUs, on 4 cores of 2 threads.\n\n$ temper status\n{}\n\nThe kernel agrees: the running web pod has been moved to CPUs {}.",
        guest.sh("temper status")?,
        guest.effective_cpus(&[web.main()])?.concat()
    ))
}

fn compare(guest: &Guest) -> Result<String> {
    let (neighbours, workload) = step("starting the workload and its neighbours", || {
        let neighbours = guest.run_neighbours(NEIGHBOURS, 150)?;
        let workload = guest.run_pod(&ContainerSpec::new("idle", 500).in_pod("trainer", "high"))?;
        guest.start_spinners()?;
        Ok((neighbours, workload))
    })?;
    let containers: Vec<_> =
        [&workload].into_iter().chain(&neighbours).map(|pod| pod.main()).collect();
    let measure = || -> Result<[f64; 4]> {
        let latency = guest.latency(workload.main(), 3, 5000, 0)?;
        let work = guest.probe(workload.main(), "work 4 0 0")?;
        let busy =
            guest.sh(&format!("{} echo $!", workload.main().background_command("spin 2")))?;
        let usage = guest.usage_of(&containers, 4)?;
        guest.sh(&format!("kill {busy}"))?;
        Ok([usage[0], (work[1] + work[3]) / 4000.0, latency.p99, usage[1..].iter().sum()])
    };
    let without = step("measuring without the plugin", measure)?;
    step("starting the plugin", || guest.start_plugin("required"))?;
    let with = step("measuring with it", measure)?;
    let rows = (0..FIGURES.len()).map(|row| {
        vec![FIGURES[row].into(), format!("{:.0}", without[row]), format!("{:.0}", with[row])]
    });
    Ok(format!(
        "2. A `high` workload requests 500m and wants 2 CPUs, beside {NEIGHBOURS} busy `background` pods.\n\n{}\n\nMeasured on: {}.",
        table(&["", "without temper", "with temper"], rows),
        guest.provenance()?
    ))
}
