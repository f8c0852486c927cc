//! `temper profile refine`: interleaved trials on a live container.

use std::{
    fs,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::{
    ProfilesArg, RunDirArg, print,
    profile::{check_new, progress, record, write_new},
    render,
    target::{self, Target},
};
use crate::{
    api::{Client, ContainerReport},
    config::{
        input::{self, Fault},
        profile::{Fitted, format},
    },
    model::text::{printable, quoted, warn},
    state::{Arm, SchedulerState, Trial},
    tuning::refine,
};

const RECORD_VERSION: u32 = 1;
const RENEWAL: Duration = Duration::from_millis(500);
const SETTLING_TIMEOUT: Duration = Duration::from_secs(30);
const LEARNING_SECONDS: u32 = 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// A profile to try, by file or name [default: variants of its own, or of a learned one]
    #[arg(long = "try", value_name = "PROFILE")]
    candidates: Vec<String>,
    /// How many times to score each arm
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=refine::MAX_ROUNDS as u64))]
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
    /// Measures the container once. The last number that it prints is the score.
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Record<'a> {
    version: u32,
    container: String,
    command: &'a [String],
    lower_is_better: bool,
    /// The baselines come first.
    arms: Vec<Contender>,
    #[serde(skip)]
    baselines: usize,
    /// In the order that they ran.
    trials: Vec<Score>,
    finished: bool,
    kept: Option<usize>,
}

#[derive(Serialize)]
struct Contender {
    name: String,
    applies: Arm,
}

#[derive(Serialize)]
struct Score {
    round: u64,
    arm: usize,
    score: f64,
}

impl Record<'_> {
    /// By arm, then round; turned so that higher is better.
    fn scores(&self) -> Vec<Vec<f64>> {
        let sign = if self.lower_is_better { -1.0 } else { 1.0 };
        let of = |arm| {
            self.trials.iter().filter(move |trial| trial.arm == arm).map(|trial| sign * trial.score)
        };
        (0..self.arms.len()).map(|arm| of(arm).collect()).collect()
    }

    fn save(&self, file: &PathBuf) -> Result<()> {
        let draft = file.with_added_extension("draft");
        let written = fs::write(&draft, serde_json::to_vec_pretty(self)?)
            .and_then(|()| fs::rename(&draft, file));
        written.with_context(|| format!("cannot write {}", file.display()))
    }

    fn table(&self) -> String {
        let scores = self.scores();
        let row = |(arm, contender): (usize, &Contender)| {
            let against = |baseline: usize| {
                let result = refine::compare(&scores[arm], &scores[baseline]);
                let text = format!("{:+.1}% (p {:.3})", result.gain * 100.0, result.chance);
                if arm < self.baselines { String::new() } else { text }
            };
            let own = self.trials.iter().filter(|trial| trial.arm == arm).map(|trial| trial.score);
            let mean = own.sum::<f64>() / scores[arm].len() as f64;
            [contender.name.clone(), format!("{mean:.4}"), against(self.baselines - 1), against(0)]
        };
        render::table(
            ["ARM", "MEAN", "GAIN OVER CURRENT", "GAIN OVER NONE"],
            self.arms.iter().enumerate().map(row),
        )
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let seconds = std::time::UNIX_EPOCH.elapsed()?.as_secs();
    let file = arguments.record.clone().unwrap_or_else(|| format!("refine-{seconds}.json").into());
    [&arguments.save, &file].into_iter().try_for_each(|file| check_new(file))?;
    let client = arguments.folder.client();
    let status = client.status().await?;
    let container = arguments.target.one(&status.containers)?;
    if status.node.scheduler.state != SchedulerState::Running {
        warn("the scheduler is not running, so the arms differ only in their cpusets");
    }

    let mut arms = vec![Contender { name: "no profile".into(), applies: Arm::NoProfile }];
    let current = container.profile.as_ref();
    arms.extend(
        current.map(|name| Contender { name: format!("current ({name})"), applies: Arm::Current }),
    );
    let baselines = arms.len();
    arms.extend(candidates(&arguments, &client, container).await?);
    let needed = refine::rounds_needed(arms.len() - baselines);
    if (arguments.rounds as usize) < needed {
        Err(Fault::new(None, format!("too few to tell a gain from luck; give {needed} at least"))
            .within("--rounds"))?;
    }
    let mut record = Record {
        version: RECORD_VERSION,
        container: container.path(),
        command: &arguments.command,
        lower_is_better: arguments.lower_is_better,
        arms,
        baselines,
        trials: Vec::new(),
        finished: false,
        kept: None,
    };

    let end =
        Trial { container: container.id.clone(), client: fastrand::u64(..), arm: Arm::Current };
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let result = tokio::select! {
        result = run_trials(&arguments, &client, &end, &mut record, &file) => result,
        _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow::anyhow!("terminated")),
    };
    // If this fails, the lease runs out in a few seconds all the same.
    let _ = client.trial(&end).await;
    result.with_context(|| {
        format!(
            "the container has its own profile back; the trials so far are in {}",
            file.display()
        )
    })?;

    let scores = record.scores();
    record.kept =
        refine::winner(&scores[baselines..], &scores[..baselines]).map(|index| index + baselines);
    record.finished = true;
    record.save(&file)?;
    let verdict = match record.kept.map(|arm| &record.arms[arm]) {
        Some(Contender { name, applies: Arm::Profile(text) }) => {
            write_new(&arguments.save, text)?;
            format!(
                "Kept {name}, in {}. Put it in the folder of profiles and name it on the pod.",
                arguments.save.display()
            )
        }
        _ => "Kept nothing: no arm beat both the current state and no profile beyond the noise."
            .into(),
    };
    print(&format!(
        "{}\n\n{}\nThe trials are in {}.",
        record.table(),
        printable(&verdict),
        printable(&file.to_string_lossy())
    ))
}

async fn candidates(
    arguments: &Arguments,
    client: &Client,
    container: &ContainerReport,
) -> Result<Vec<Contender>> {
    let named = |name: &String| -> Result<Contender> {
        let file = PathBuf::from(name);
        let text = match arguments.profiles.load()?.get(name) {
            Ok(entry) if !file.is_file() => Ok(entry.text.clone()),
            Err(problem) if !name.contains(['/', '.']) && !file.exists() => {
                Err(Fault::new(None, problem))
            }
            _ => input::read_file(&file),
        };
        let text = text.and_then(|text| format::parse_one(&text).map(|_| text));
        Ok(Contender {
            name: name.clone(),
            applies: Arm::Profile(text.map_err(|fault| fault.within(name))?),
        })
    };
    if !arguments.candidates.is_empty() {
        return arguments.candidates.iter().map(named).collect();
    }
    let observed = client.observe(&target::about(container, 0.1)).await?.containers.pop();
    let (base, mut all) = match observed.and_then(|observed| observed.applied_profile) {
        Some(current) => (current, Vec::new()),
        None => {
            let learned = record(client, container, LEARNING_SECONDS, "refined").await?.profile;
            (learned.clone(), vec![("learned".to_owned(), learned)])
        }
    };
    all.extend(refine::variants(&base));
    ensure!(
        !all.is_empty(),
        "the profile {} has nothing to vary; name others with --try",
        base.name
    );
    let contender = |(name, profile): (String, Fitted)| {
        let heading = [format!("From {}, tried on {} as: {name}", base.name, container.path())];
        Contender {
            applies: Arm::Profile(format::write(
                &Fitted { name: "refined".into(), ..profile },
                &heading,
                &[],
            )),
            name,
        }
    };
    Ok(all.into_iter().map(contender).collect())
}

async fn run_trials(
    arguments: &Arguments,
    client: &Client,
    base: &Trial,
    record: &mut Record<'_>,
    file: &PathBuf,
) -> Result<()> {
    record.save(file)?;
    let bar = progress(arguments.rounds * record.arms.len() as u64, "running the trials")?;
    let mut random = fastrand::Rng::new();
    for round in 1..=arguments.rounds {
        for arm in refine::order(record.arms.len(), &mut random) {
            let trial = Trial { arm: record.arms[arm].applies.clone(), ..base.clone() };
            let score = run_trial(arguments, client, &trial).await?;
            let news = printable(&format!("round {round}, {}: {score}", record.arms[arm].name));
            if bar.is_hidden() {
                warn(&news);
            }
            bar.set_message(news);
            bar.inc(1);
            record.trials.push(Score { round, arm, score });
            record.save(file)?;
        }
    }
    bar.finish_and_clear();
    Ok(())
}

async fn run_trial(arguments: &Arguments, client: &Client, trial: &Trial) -> Result<f64> {
    let began = Instant::now();
    while !client.trial(trial).await? {
        ensure!(
            began.elapsed() < SETTLING_TIMEOUT,
            "the runtime has not taken the new cpusets; a plugin that it launched cannot make it"
        );
        sleep(RENEWAL).await;
    }
    let renew = async {
        loop {
            sleep(RENEWAL).await;
            client.trial(trial).await?;
        }
    };
    let measure = async {
        sleep(Duration::from_secs(arguments.warm_up.into())).await;
        score(&arguments.command).await
    };
    tokio::select! {
        failure = renew => failure,
        score = measure => score,
    }
}

async fn score(command: &[String]) -> Result<f64> {
    let (program, arguments) = command.split_first().context("no command")?;
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await;
    let output = output.with_context(|| format!("cannot run {}", quoted(program)))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if !output.status.success() {
        bail!(
            "the command failed ({}): {}",
            output.status,
            stderr.lines().last().unwrap_or_default()
        );
    }
    last_number(&stdout)
        .with_context(|| format!("the command printed no number, only {}", quoted(stdout.trim())))
}

/// A word that is a number, with or without a unit. One that only ends in digits, as `p99` does,
/// is a label.
fn last_number(text: &str) -> Option<f64> {
    let words = text.split(|c: char| c.is_whitespace() || "=:;()[]{}\"".contains(c));
    let number = |word: &str| {
        let digits = word.trim_end_matches(|c: char| !c.is_ascii_digit()).replace(',', "");
        digits.parse::<f64>().ok().filter(|number| number.is_finite())
    };
    words.rev().find_map(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_score_is_the_last_number() {
        let cases = [
            ("3 runs\r\n44.5\r\n", Some(44.5)),
            ("latency=1.5e-3s at p99", Some(0.0015)),
            ("{\"rate\": 1,200.5}", Some(1200.5)),
            ("NaN inf", None),
        ];
        for (text, score) in cases {
            assert_eq!(last_number(text), score, "{text}");
        }
    }
}
