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
    scenario::{LADDER, Scenario, TOP},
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
    /// How long each end of the ladder is measured; the rungs between get a quarter of it
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=40))]
    seconds: u32,
    /// Only these arms
    #[arg(long, value_delimiter = ',')]
    arms: Vec<Arm>,
    /// Your own config for scx_layered, in the form of layered.json
    #[arg(long, value_name = "FILE")]
    layers: Option<PathBuf>,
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
        let mut job = |guest: &Guest| run_rounds(guest, scenario, arguments, &mut results, file);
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
    arguments: &Arguments,
    results: &mut Results,
    file: &Path,
) -> Result<()> {
    let (name, Results { settings, scenarios, .. }) = (&scenario.name, &*results);
    let rounds = usize::from(arguments.rounds);
    let done = scenarios.get(name).map_or(0, |series| series.rounds.len());
    if settings.arms.contains(&Arm::Layered) && scenario.arms.contains(&Arm::Layered) {
        arm::install_layered(guest)?;
    }
    let stage = step(&format!("{name}: starting its pods"), || Stage::set_up(guest, scenario))?;
    let provenance = prepare_host(&stage)?;
    for round in done..rounds {
        let (settings, mut samples) = (&results.settings, Vec::new());
        let mut arms = scenario.arms_in_round(round);
        arms.retain(|arm| settings.arms.contains(arm));
        for run in arms.chunk_by(|one, next| one.runs_our_scheduler() && next.runs_our_scheduler())
        {
            for &arm in run {
                let readings =
                    step(&format!("{name}: round {} of {rounds}, {arm}", round + 1), || {
                        arm.put_on(&stage, arguments.layers.as_deref())?;
                        stage.climb(settings, arm.warm_up())
                    })?;
                arm.check_it_held(guest)?;
                samples.extend(readings.into_iter().map(|reading| Sample { arm, reading }));
            }
            arm::leave(guest)?;
            stage.reset_cgroups()?;
        }
        let series = results.scenarios.entry(name.clone()).or_default();
        (series.provenance, series.cpus) = (provenance.clone(), stage.cores.cpus());
        series.rounds.push(samples);
        results.save(file)?;
    }
    Ok(())
}

/// Gives the label for the figures that follow.
fn prepare_host(stage: &Stage) -> Result<String> {
    let guest = stage.guest;
    let mut label = vec![guest.provenance()?];
    if stage.models_smt {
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
