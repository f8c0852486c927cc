//! `temper profile`, but for `refine`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::{
    FormatArg, ProfilesArg, RunDirArg, block_on, print, refine, render, show,
    target::{self, Target},
};
use crate::{
    api::{Client, ContainerReport},
    config::{
        input::{BadInput, Fault},
        profile::{Catalog, files_in, format},
    },
    model::text::{count, printable_lines, warn},
    tuning::learn::{self, Lesson, Trace},
};

/// Short, so that workers which live for one epoch are seen.
const LEARNING_WINDOW: u32 = 2;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the built-in profiles and those in the folder
    List {
        #[command(flatten)]
        profiles: ProfilesArg,
        #[command(flatten)]
        format: FormatArg,
    },
    /// Print a profile's file
    Show {
        name: String,
        #[command(flatten)]
        profiles: ProfilesArg,
    },
    /// Check profiles as the plugin would read them
    Check {
        /// Files or folders [default: the folder of profiles]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        profiles: ProfilesArg,
    },
    /// Print the JSON Schema of a profile
    Schema,
    /// Record a running container, and write a profile for its threads
    Learn {
        #[command(flatten)]
        target: Target,
        /// How long to record it, under its usual load
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=3600))]
        seconds: u32,
        /// The profile's name
        #[arg(long, default_value = "learned", value_parser = format::parse_name)]
        name: String,
        /// A new file to write it to [default: standard output]
        #[arg(long, value_name = "FILE")]
        save: Option<PathBuf>,
        #[command(flatten)]
        folder: RunDirArg,
    },
    /// Try variants of a profile on a running container, and keep one that measures better
    Refine(refine::Arguments),
}

#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    /// None for a built-in one.
    file: Option<String>,
    description: &'a str,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List { profiles, format } => {
            let catalog = profiles.load()?;
            let listed = catalog.entries().map(|entry| Listed {
                name: &entry.profile.name,
                file: entry.file.as_ref().map(|file| file.display().to_string()),
                description: &entry.profile.description,
            });
            show(format.output, &listed.collect::<Vec<_>>(), |listed| {
                let row = |one: &Listed| {
                    [one.name, one.file.as_deref().unwrap_or("built in"), one.description]
                        .map(String::from)
                };
                render::table(["NAME", "FROM", "DESCRIPTION"], listed.iter().map(row))
            })
        }
        Command::Show { name, profiles } => {
            let catalog = profiles.load()?;
            let entry =
                catalog.get(&name).map_err(|problem| Fault::new(None, problem).within("NAME"))?;
            print(&printable_lines(&entry.text))
        }
        Command::Check { files, profiles } => {
            let expand = |path: &PathBuf| files_in(path).unwrap_or_else(|_| vec![path.clone()]);
            let catalog = match files.is_empty() {
                true => profiles.load()?,
                false => Catalog::from_files(&files.iter().flat_map(expand).collect::<Vec<_>>())?,
            };
            let found = catalog.entries().filter(|entry| entry.file.is_some()).count();
            print(&format!("{}, with no fault", count(found, "profile")))
        }
        Command::Schema => print(&crate::config::profile::schema()),
        Command::Refine(arguments) => block_on(refine::run(arguments)),
        Command::Learn { target, seconds, name, save, folder } => block_on(async {
            save.as_deref().map(check_new).transpose()?;
            let client = folder.client();
            let status = client.status().await?;
            let container = target.one(&status.containers)?;
            let heading = [
                format!(
                    "Learned from {seconds} s of {}. It has not been measured:",
                    container.path()
                ),
                "`temper profile refine --try` shows whether it helps.".into(),
            ];
            let text = record(&client, container, seconds, &name).await?.to_yaml(&heading);
            match save {
                Some(file) => {
                    write_new(&file, &text).map(|()| warn(&format!("wrote {}", file.display())))
                }
                None => print(text.trim_end()),
            }
        }),
    }
}

pub fn progress(steps: u64, what: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg} ({eta} left)")?;
    let bar = ProgressBar::new(steps).with_style(style).with_message(what.to_owned());
    if bar.is_hidden() {
        warn(what);
    }
    bar.tick();
    Ok(bar)
}

pub async fn record(
    client: &Client,
    container: &ContainerReport,
    seconds: u32,
    name: &str,
) -> Result<Lesson> {
    let windows = seconds.div_ceil(LEARNING_WINDOW);
    let question = target::about(container, f64::from(seconds) / f64::from(windows));
    let bar = progress(windows.into(), &format!("recording for {seconds} s"))?;
    let mut traces = BTreeMap::<_, Trace>::new();
    for _ in 0..windows {
        let mut observed = client.observe(&question).await?.containers.into_iter();
        let observed = observed
            .find(|observed| observed.report.id == container.id && observed.activity.is_some());
        let observed =
            observed.context("the container has stopped, or its cgroup cannot be read")?;
        for thread in observed.threads {
            let (activity, trace) = (thread.activity, traces.entry(thread.tid).or_default());
            let wanted = activity.cpu_seconds
                + activity.wait_seconds
                + activity.throttled_seconds.unwrap_or(0.0);
            trace.demand += (wanted / observed.seconds).min(1.0) / f64::from(windows);
            trace.runs_per_second += thread.runs as f64 / observed.seconds / f64::from(windows);
            (trace.name, trace.parent) = (thread.name, thread.parent_pid);
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    let lesson = learn::learn(name, &traces);
    ensure!(
        !lesson.profile.groups.is_empty(),
        "none of its {} was busy, so a profile would not help; record it under its usual load",
        count(traces.len(), "thread")
    );
    Ok(lesson)
}

/// Before the long part, so that its result is not lost.
pub fn check_new(file: &Path) -> Result<(), BadInput> {
    let problem = match File::create_new(file).and_then(|_| std::fs::remove_file(file)) {
        Ok(()) => return Ok(()),
        Err(error) => format!("cannot make it: {error}; name a new file"),
    };
    Err(Fault::new(None, problem).within(file.display()))
}

pub fn write_new(file: &Path, text: &str) -> Result<()> {
    let written = File::create_new(file).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", file.display()))
}
