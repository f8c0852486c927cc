//! `make bench`: real workloads over a ladder of neighbours, beside the real alternatives.
//! docs/benchmarks.md has the method.

mod arm;
mod estimate;
mod plot;
mod report;
mod results;
mod scenario;
mod stage;
mod targets;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use temper_rig::{Guest, step, with_retries};

use crate::{
    arm::Arm,
    results::{Results, Sample, Settings},
    scenario::{LADDER, Scenario, Shape, TOP},
    stage::Stage,
};

/// Run it again with the same options to resume, or with more rounds to add them.
#[derive(Parser)]
struct Arguments {
    /// The folder for results.json, report.md and the plots
    #[arg(long)]
    out: PathBuf,
    /// Three scenarios, the ends of the ladder, and our arms beside the default and `cpu.idle`
    #[arg(long)]
    quick: bool,
    /// Measure on this spare machine, which ssh must reach as root, in place of a guest
    #[arg(long, value_name = "root@HOST")]
    node: Option<String>,
    /// The guest's
    #[arg(long, default_value = "newest", conflicts_with = "node")]
    kernel: String,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long each rung is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=40))]
    seconds: u32,
    /// Only these arms
    #[arg(long, value_delimiter = ',')]
    arms: Vec<Arm>,
    /// Only 0 and 16 neighbours
    #[arg(long)]
    ends: bool,
    /// Only write the report again, from results.json
    #[arg(long)]
    report: bool,
    /// Only the scenarios whose names begin with one of these
    names: Vec<String>,
}

impl Arguments {
    fn settings(&self) -> Result<Settings> {
        let arms = match (&self.arms[..], self.quick) {
            ([], true) => &[Arm::Default, Arm::CpuIdle, Arm::Tier, Arm::Profile, Arm::LendIdle],
            ([], false) => Arm::value_variants(),
            (arms, _) => arms,
        };
        Ok(Settings {
            binary_sha256: temper_rig::binary_digest()?,
            machine: if self.node.is_some() { "a real node" } else { &self.kernel }.into(),
            window_seconds: self.seconds,
            rungs: if self.quick || self.ends { vec![0, TOP] } else { LADDER.into() },
            arms: arms.into(),
        })
    }

    fn wants(&self, scenario: &Scenario) -> bool {
        match self.names.is_empty() {
            true => scenario.quick || !self.quick,
            false => self.names.iter().any(|name| scenario.name.starts_with(name)),
        }
    }
}

fn main() -> Result<()> {
    let (arguments, scenarios) = (Arguments::parse(), scenario::all()?);
    let file = arguments.out.join("results.json");
    let results = match arguments.report {
        true => Results::read(&file)?.with_context(|| format!("there is no {}", file.display()))?,
        false => measure(&arguments, &scenarios, &file)?,
    };
    report::write(&arguments.out, &scenarios, &results)?;
    println!("The report is {}", arguments.out.join("report.md").display());
    Ok(())
}

fn measure(arguments: &Arguments, scenarios: &[Scenario], file: &Path) -> Result<Results> {
    let wanted: Vec<_> = scenarios.iter().filter(|scenario| arguments.wants(scenario)).collect();
    let names: Vec<_> = scenarios.iter().map(|scenario| scenario.name.as_str()).collect();
    ensure!(!wanted.is_empty(), "no such scenario; there are {}", names.join(", "));
    fs::create_dir_all(&arguments.out)
        .with_context(|| format!("cannot make {}", arguments.out.display()))?;
    let mut results = Results::resume(file, arguments.settings()?)?;
    let (node, mut slot) = (arguments.node.as_deref().map(Guest::adopt).transpose()?, None);
    let rounds = usize::from(arguments.rounds);
    for scenario in wanted {
        if results.scenarios.get(&scenario.name).is_some_and(|series| series.rounds.len() >= rounds)
        {
            continue;
        }
        let mut job = |guest: &Guest| run_rounds(guest, scenario, rounds, &mut results, file);
        match &node {
            Some(node) => job(node)?,
            None => with_retries(
                &mut slot,
                &scenario.shape.machine(&arguments.kernel),
                &scenario.name,
                job,
            )?,
        }
    }
    if let Some(node) = &node {
        node.remove_all_pods()?;
    }
    Ok(results)
}

fn run_rounds(
    guest: &Guest,
    scenario: &Scenario,
    rounds: usize,
    results: &mut Results,
    file: &Path,
) -> Result<()> {
    let (name, Results { settings, scenarios, .. }) = (&scenario.name, &*results);
    let done = scenarios.get(name).map_or(0, |series| series.rounds.len());
    if settings.arms.contains(&Arm::Layered) && scenario.arms.contains(&Arm::Layered) {
        guest.upload(
            &temper_rig::cached(&["layered"])?.join("bin/scx_layered"),
            "/tmp/scx_layered",
        )?;
    }
    let stage = step(&format!("{name}: starting its pods"), || Stage::set_up(guest, scenario))?;
    let provenance = prepare_host(guest, scenario)?;
    for round in done..rounds {
        let Settings { arms, rungs, window_seconds, .. } = &results.settings;
        let mut samples = Vec::new();
        for arm in scenario.arms_in_round(round).into_iter().filter(|arm| arms.contains(arm)) {
            let readings =
                step(&format!("{name}: round {} of {rounds}, {arm}", round + 1), || {
                    arm.around(&stage, || stage.climb(rungs, *window_seconds))
                })?;
            samples.extend(readings.into_iter().map(|reading| Sample { arm, reading }));
        }
        let series = results.scenarios.entry(name.clone()).or_default();
        (series.provenance, series.cpus) = (provenance.clone(), stage.cores.cpus());
        series.rounds.push(samples);
        results.save(file)?;
    }
    Ok(())
}

/// Gives the label for the figures that follow.
fn prepare_host(guest: &Guest, scenario: &Scenario) -> Result<String> {
    let mut label = vec![guest.provenance()?];
    if guest.is_virtual() && scenario.shape == Shape::Smt {
        guest.model_smt()?;
        label.push("modelled SMT".into());
    } else if guest.is_virtual() {
        guest.make_timers_prompt()?;
    }
    // The workload leaves this file where it has one.
    if guest.sh("test -e /run/load/modelled").is_ok() {
        label.push("modelled accelerator".into());
    }
    Ok(label.join(", "))
}
