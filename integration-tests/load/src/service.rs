//! Endless loads that stand in for servers, and log each request.

use std::{
    ffi::OsString,
    io::Read,
    num::NonZeroU64,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::thread::set_current_timer_slack;

use crate::{
    on_threads,
    progress::{Entry, Log, now},
    work::compute,
};

/// A client gives up after this, so that no backlog outlasts the load that caused it.
const PATIENCE: Duration = Duration::from_millis(250);

/// With a period, requests come whether or not the last one has been answered.
pub fn respond(
    threads: usize,
    period: Option<Duration>,
    work: Duration,
    accelerator: Duration,
) -> Result<()> {
    std::fs::write("/run/load/modelled", "")?;
    let log = Log::open()?;
    let worker = |index: usize| -> Result<()> {
        set_current_timer_slack(NonZeroU64::new(1))?;
        // The threads' requests come at different times, as they would from different clients.
        let mut arrival = now() + period.unwrap_or_default() * index as u32 / threads as u32;
        loop {
            arrival = period.map_or_else(now, |period| arrival + period);
            sleep(arrival.saturating_sub(now()));
            let waited = now().saturating_sub(arrival);
            if waited > PATIENCE {
                log.write(Entry { ended: now(), taken: waited, ..Entry::default() })?;
                // It keeps its phase, and skips the requests that it missed.
                let period = period.unwrap_or(PATIENCE);
                arrival += period * waited.div_duration_f64(period) as u32;
                continue;
            }
            compute(work);
            sleep(accelerator);
            let ended = now();
            log.write(Entry {
                ended,
                taken: ended - arrival,
                on_accelerator: accelerator,
                units: 1,
                ..Entry::default()
            })?;
        }
    };
    on_threads(threads, worker).map(drop)
}

/// Logs how late each wake-up is.
pub fn wake_up(pause: Duration, work: Duration) -> Result<()> {
    set_current_timer_slack(NonZeroU64::new(1))?;
    let log = Log::open()?;
    loop {
        let due = now() + pause;
        sleep(pause);
        log.write_since(due)?;
        compute(work);
    }
}

pub fn relay(bytes: usize, command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command")?;
    let child = Command::new(program).args(arguments).stdout(Stdio::piped()).spawn()?;
    let mut output = child.stdout.context("no output")?;
    Log::open()?.repeat(1, || Ok(output.read_exact(&mut vec![0; bytes])?))
}
