//! `make demo`: what a critical pod is given, and what a tier is worth against noisy neighbours.

use anyhow::Result;
use temper_rig::{ContainerSpec, Guest, Machine, median, step, table, with_retries};

const NEIGHBOURS: usize = 8;
const ROUNDS: usize = 3;
const FIGURES: [&str; 4] = [
    "the workload's CPU (millicores)",
    "its work (thousand units a second)",
    "its wake-up p99 (µs)",
    "the neighbours' CPU (millicores)",
];

fn main() -> Result<()> {
    let mut slot = None;
    let mut boot_and_run = |machine: Machine, part: fn(&Guest) -> Result<String>| {
        step(&format!("booting a guest with {} CPUs", machine.cpus()), || {
            with_retries(&mut slot, &machine, "demo", |_| Ok(()))
        })?;
        with_retries(&mut slot, &machine, "demo", part).map(|text| println!("\n{text}\n"))
    };
    boot_and_run(Machine::new("newest", 4, 2), show_placement)?;
    boot_and_run(Machine::new("newest", 2, 1), compare)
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
    guest.make_timers_prompt()?;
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
        guest.sh(&workload.main().background_command("work 6 0 0"))?;
        let usage = guest.usage_of(&containers, 4)?;
        guest.sh("sleep 2")?;
        Ok([usage[0], (work[1] + work[3]) / 4000.0, latency.p99, usage[1..].iter().sum()])
    };

    let (mut without, mut with) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        without.push(step(&format!("round {round} of {ROUNDS}, without the plugin"), || {
            guest.stop_plugin().and_then(|()| measure())
        })?);
        with.push(step(&format!("round {round} of {ROUNDS}, with the plugin"), || {
            guest.start_plugin("required").and_then(|()| measure())
        })?);
    }
    let cell = |runs: &[[f64; 4]], figure: usize| {
        format!("{:.0}", median(runs.iter().map(|run| run[figure]).collect()))
    };
    let rows = FIGURES
        .iter()
        .enumerate()
        .map(|(figure, name)| vec![name.to_string(), cell(&without, figure), cell(&with, figure)]);
    Ok(format!(
        "2. A `high` workload requests 500m and wants 2 CPUs, beside {NEIGHBOURS} busy `background` pods.\n\n{}\n\nMedians of {ROUNDS} interleaved rounds ({}).",
        table(&["", "without temper", "with temper"], rows),
        guest.machine.provenance()
    ))
}
