//! `temper profile refine`: its flags, and its table of results.

use std::{
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Result;

use super::{ProfilesArg, RunDirArg, print, profile::progress_bar, render, target::Target, warn};
use crate::{
    model::text::printable,
    state::SchedulerState,
    tuning::{
        refine::{self, NamedArm, Options, Record},
        statistics::{self, MAX_ROUNDS},
    },
};

/// The flags of `temper profile refine`, and the command that scores a trial.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// A profile to try, by file or name [default: variants of its own, or of a learned one]
    #[arg(long = "try", value_name = "PROFILE")]
    candidates: Vec<String>,
    /// How many times to score each arm
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=MAX_ROUNDS as u64))]
    rounds: u64,
    /// Seconds between a change of profile and its score
    #[arg(long, value_name = "SECONDS", default_value_t = 3)]
    warm_up: u16,
    /// The score is a time, not a rate
    #[arg(long)]
    lower_is_better: bool,
    /// A new file for the winner, if there is one
    #[arg(long, value_name = "FILE", default_value = "refined.yaml")]
    save: PathBuf,
    /// A new file for the record of the trials [default: refine-TIME.json]
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    profiles: ProfilesArg,
    #[command(flatten)]
    folder: RunDirArg,
    /// Measures the container once. The last number that it prints, with its unit, is the score.
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

/// Runs the trials, and prints how each arm did and which was kept.
pub async fn run(arguments: Arguments) -> Result<()> {
    let load = |name: &String| NamedArm::load(name, &arguments.profiles.load()?);
    let default_record = format!("refine-{}.json", UNIX_EPOCH.elapsed()?.as_secs());
    let options = Options {
        candidates: arguments.candidates.iter().map(load).collect::<Result<_, _>>()?,
        rounds: arguments.rounds,
        warm_up: Duration::from_secs(arguments.warm_up.into()),
        lower_is_better: arguments.lower_is_better,
        save: arguments.save,
        record: arguments.record.unwrap_or(default_record.into()),
        command: arguments.command,
    };
    let client = arguments.folder.client();
    let status = client.status().await?;
    let container = arguments.target.one(&status.containers)?;
    if status.node.scheduler.state != SchedulerState::Running {
        warn("the scheduler is not running, so the arms differ only in their cpusets");
    }
    let record = refine::refine(&client, container, &options, &progress_bar()?).await?;
    let verdict = match record.kept {
        Some(arm) => format!(
            "Kept {}, in {}. Put it in the folder of profiles and name it on the pod.",
            record.arms[arm].name,
            options.save.display()
        ),
        None => "Kept nothing: no arm beat both the current state and no profile beyond the noise."
            .into(),
    };
    let (verdict, file) = (printable(&verdict), printable(&options.record.to_string_lossy()));
    print(&format!("{}\n\n{verdict}\nThe trials are in {file}.", table(&record)))
}

fn table(record: &Record) -> String {
    let scores = record.scores();
    let row = |(arm, NamedArm { name, .. }): (usize, &NamedArm)| {
        let against = |baseline: usize| {
            let result = statistics::compare(&scores[arm], &scores[baseline]);
            let text = format!("{:+.1}% (p {:.3})", result.gain * 100.0, result.chance);
            if arm < record.baselines { String::new() } else { text }
        };
        let mean =
            format!("{:.4} {}", record.mean(arm), record.unit.as_deref().unwrap_or_default());
        [name.clone(), mean.trim().into(), against(record.baselines - 1), against(0)]
    };
    let header = ["ARM", "MEAN", "GAIN OVER CURRENT", "GAIN OVER NONE"];
    render::table(header, record.arms.iter().enumerate().map(row))
}
