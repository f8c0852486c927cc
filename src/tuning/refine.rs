//! `temper profile refine`: trying profiles in turn on a running container, and keeping a winner.
//!
//! As in an A/B test, each thing that is tried is an arm. The baseline arms are "no profile" and the
//! container's current one.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::{Progress, check_new, query_for, record, score::Score, statistics, write_new};
use crate::{
    api::{Client, ContainerReport},
    config::{
        input::{self, BadInput},
        profile::{AppliedProfile, Catalog, format},
    },
    model::text::quoted,
    state::{Arm, Trial},
    sys::file,
};

const RECORD_VERSION: u32 = 1;
/// The plugin ends a trial that has not been renewed for a few seconds.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const SETTLING_TIMEOUT: Duration = Duration::from_secs(30);
const LEARNING_SECONDS: u32 = 10;

/// How to run and judge the trials.
pub struct Options {
    /// The profiles to try. With none, variants of the current or a learned profile are tried.
    pub candidates: Vec<NamedArm>,
    /// Each arm is scored this many times.
    pub rounds: u64,
    /// The time between a change of profile and its score.
    pub warm_up: Duration,
    /// Whether the score is a time, rather than a rate.
    pub lower_is_better: bool,
    /// The winning profile is written to this new file.
    pub save: PathBuf,
    /// The [`Record`] is written to this new file, and rewritten after each trial.
    pub record: PathBuf,
    /// The program that measures the container once, and its arguments.
    pub command: Vec<String>,
}

/// Everything that was tried and measured. Users' scripts read it as JSON.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    container: String,
    command: Vec<String>,
    lower_is_better: bool,
    /// Every score is converted to this unit, which is that of the first.
    pub unit: Option<String>,
    /// The baselines come first, then the candidates.
    pub arms: Vec<NamedArm>,
    /// The number of baseline arms, which is 1 for a container with no profile.
    #[serde(skip)]
    pub baselines: usize,
    /// The trials are in the order that they ran.
    trials: Vec<TrialResult>,
    finished: bool,
    /// The index of the arm that won, if one did.
    pub kept: Option<usize>,
}

/// One of the things that are compared.
#[derive(Clone, Serialize)]
pub struct NamedArm {
    /// Its name in the table of results.
    pub name: String,
    applies: Arm,
}

#[derive(Serialize)]
struct TrialResult {
    round: u64,
    arm: usize,
    score: f64,
}

impl NamedArm {
    /// Reads the profile that the user gave, as a file or as a name in the catalog.
    pub fn load(name: &str, catalog: &Catalog) -> Result<Self, BadInput> {
        let file = Path::new(name);
        let text = match catalog.get(name) {
            Ok(entry) if !file.is_file() => Ok(entry.text.clone()),
            Err(problem) if !name.contains(['/', '.']) && !file.exists() => {
                return Err(BadInput::new(name, problem));
            }
            _ => input::read_file(file),
        };
        let text = text.and_then(|text| format::parse_one(&text).map(|_| text));
        Ok(Self {
            name: name.into(),
            applies: Arm::Profile(text.map_err(|fault| fault.within(name))?),
        })
    }
}

impl Record {
    /// Returns an arm's mean score, in the record's unit.
    pub fn mean(&self, arm: usize) -> f64 {
        self.scores_of(arm).sum::<f64>() / self.scores_of(arm).count() as f64
    }

    /// Returns the scores by arm and then by round, with their sign such that higher is better.
    pub fn scores(&self) -> Vec<Vec<f64>> {
        let sign = if self.lower_is_better { -1.0 } else { 1.0 };
        let signed = |arm| self.scores_of(arm).map(|score| sign * score).collect();
        (0..self.arms.len()).map(signed).collect()
    }

    fn scores_of(&self, arm: usize) -> impl Iterator<Item = f64> {
        self.trials.iter().filter(move |trial| trial.arm == arm).map(|trial| trial.score)
    }

    fn save(&self, path: &Path) -> Result<()> {
        file::replace(path, &serde_json::to_vec_pretty(self)?, 0o644)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Runs the trials and saves the winner, if there is one. The container ends with its own profile.
pub async fn refine(
    client: &Client,
    container: &ContainerReport,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<Record> {
    [&options.save, &options.record].into_iter().try_for_each(|file| check_new(file))?;
    let mut arms = vec![NamedArm { name: "no profile".into(), applies: Arm::NoProfile }];
    if let Some(name) = &container.profile {
        arms.push(NamedArm { name: format!("current ({name})"), applies: Arm::Current });
    }
    let baselines = arms.len();
    arms.extend(match options.candidates.is_empty() {
        true => variants(client, container, progress).await?,
        false => options.candidates.clone(),
    });
    let needed = statistics::rounds_needed(arms.len() - baselines);
    if (options.rounds as usize) < needed {
        let problem = format!("too few to tell a gain from luck; give {needed} at least");
        return Err(BadInput::new("--rounds", problem).into());
    }
    let mut record = Record {
        version: RECORD_VERSION,
        container: container.path(),
        command: options.command.clone(),
        lower_is_better: options.lower_is_better,
        unit: None,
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
        result = run_rounds(options, client, &end, &mut record, progress) => result,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
    };
    let profile = match client.trial(&end).await {
        Ok(_) => "the container has its own profile back",
        Err(_) => "the plugin did not confirm the end of the trial, which lapses in a few seconds",
    };
    let path = options.record.display();
    result.with_context(|| format!("{profile}; the trials so far are in {path}"))?;

    let scores = record.scores();
    let winner = statistics::winner(&scores[baselines..], &scores[..baselines]);
    (record.kept, record.finished) = (winner.map(|index| index + baselines), true);
    record.save(&options.record)?;
    if let Some(Arm::Profile(text)) = record.kept.map(|arm| &record.arms[arm].applies) {
        write_new(&options.save, text)?;
    }
    Ok(record)
}

/// Varies the container's profile. If it has none, one is learned, and is itself a candidate.
async fn variants(
    client: &Client,
    container: &ContainerReport,
    progress: &dyn Fn(Progress),
) -> Result<Vec<NamedArm>> {
    let observed = client.observe(&query_for(container, 0.1)).await?.containers.pop();
    let (base, mut all) = match observed.and_then(|observed| observed.applied_profile) {
        Some(current) => (current, Vec::new()),
        None => {
            let learned = record(client, container, LEARNING_SECONDS, "refined", progress).await?;
            (learned.profile.clone(), vec![("learned".to_owned(), learned.profile)])
        }
    };
    all.extend(statistics::variants(&base));
    ensure!(
        !all.is_empty(),
        "the profile {} has nothing to vary; name others with --try",
        base.name
    );
    let arm = |(name, profile): (String, AppliedProfile)| {
        let heading = [format!("From {}, tried on {} as: {name}", base.name, container.path())];
        let text =
            format::write(&AppliedProfile { name: "refined".into(), ..profile }, &heading, &[]);
        NamedArm { name, applies: Arm::Profile(text) }
    };
    Ok(all.into_iter().map(arm).collect())
}

async fn run_rounds(
    options: &Options,
    client: &Client,
    base: &Trial,
    record: &mut Record,
    progress: &dyn Fn(Progress),
) -> Result<()> {
    record.save(&options.record)?;
    let total = options.rounds * record.arms.len() as u64;
    progress(Progress { done: 0, total, message: "running the trials" });
    let mut random = fastrand::Rng::new();
    for round in 1..=options.rounds {
        for arm in statistics::order(record.arms.len(), &mut random) {
            let trial = Trial { arm: record.arms[arm].applies.clone(), ..base.clone() };
            let printed = run_trial(options, client, &trial).await?;
            let unit = record.unit.get_or_insert_with(|| printed.unit.clone());
            let score = printed.in_unit(unit)?;
            let message = format!("round {round}, {}: {score} {unit}", record.arms[arm].name);
            record.trials.push(TrialResult { round, arm, score });
            record.save(&options.record)?;
            progress(Progress { done: record.trials.len() as u64, total, message: message.trim() });
        }
    }
    Ok(())
}

async fn run_trial(options: &Options, client: &Client, trial: &Trial) -> Result<Score> {
    let began = Instant::now();
    while !client.trial(trial).await? {
        ensure!(
            began.elapsed() < SETTLING_TIMEOUT,
            "the runtime has not taken the new cpusets; a plugin that it launched cannot make it"
        );
        sleep(RENEWAL_INTERVAL).await;
    }
    let renew = async {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            client.trial(trial).await?;
        }
    };
    tokio::select! {
        failure = renew => failure,
        score = measure(options) => score,
    }
}

async fn measure(options: &Options) -> Result<Score> {
    sleep(options.warm_up).await;
    let (program, arguments) = options.command.split_first().context("no command")?;
    let mut command = Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {}", quoted(program)))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let complaint = stderr.lines().last().unwrap_or_default();
    ensure!(output.status.success(), "the command failed ({}): {complaint}", output.status);
    Score::parse(&String::from_utf8_lossy(&output.stdout))
}
