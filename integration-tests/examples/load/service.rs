//! Endless loads that log their progress, for the benchmark.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{Read, Write},
    num::NonZeroU64,
    path::Path,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::thread::set_current_timer_slack;

use crate::{burn, on_threads};

/// A line for each unit of work: how long it took, and how long on the accelerator, in µs.
pub const PROGRESS: &str = "/run/load/progress";
/// A client gives up after this, so that no backlog outlasts the load that caused it.
const PATIENCE: Duration = Duration::from_millis(250);

fn log(mut progress: &File, taken: Duration, accelerated: Duration) -> Result<()> {
    let line = format!("{:09} {:09}\n", taken.as_micros(), accelerated.as_micros());
    Ok(progress.write_all(line.as_bytes())?)
}

fn appending(path: &str) -> Result<File> {
    Ok(File::options().create(true).append(true).open(path)?)
}

/// Each has its own, so that a starved neighbour holds no lock that the others want.
pub fn toil_file(number: usize) -> String {
    format!("/run/load/toil-{number}")
}

pub fn toil(threads: usize, number: usize) -> Result<()> {
    while !Path::new("/run/load/toil-start").exists() {
        sleep(Duration::from_millis(200));
    }
    let file = appending(&toil_file(number))?;
    let toiler = |_| -> Result<()> {
        loop {
            (0..200).for_each(|_| burn::unit());
            (&file).write_all(b".")?;
        }
    };
    on_threads(threads, toiler).map(drop)
}

/// With a period, requests come whether or not the last one has been answered.
pub fn respond(
    threads: usize,
    period: Option<Duration>,
    compute: Duration,
    accelerator: Duration,
) -> Result<()> {
    fs::write("/run/load/modelled", "")?;
    let progress = appending(PROGRESS)?;
    let worker = |_| -> Result<()> {
        set_current_timer_slack(NonZeroU64::new(1))?;
        let mut arrival = Instant::now();
        loop {
            arrival = period.map_or_else(Instant::now, |period| arrival + period);
            sleep(arrival.saturating_duration_since(Instant::now()));
            if arrival.elapsed() > 10 * PATIENCE {
                // It has been frozen.
                arrival = Instant::now();
            } else if arrival.elapsed() > PATIENCE {
                log(&progress, arrival.elapsed(), Duration::ZERO)?;
            } else {
                burn::compute(compute);
                sleep(accelerator);
                log(&progress, arrival.elapsed(), accelerator)?;
            }
        }
    };
    on_threads(threads, worker).map(drop)
}

pub fn relay(bytes: usize, command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command")?;
    let child = Command::new(program).args(arguments).stdout(Stdio::piped()).spawn()?;
    let (mut output, progress) = (child.stdout.context("no output")?, appending(PROGRESS)?);
    loop {
        let began = Instant::now();
        output.read_exact(&mut vec![0; bytes])?;
        log(&progress, began.elapsed(), Duration::ZERO)?;
    }
}
