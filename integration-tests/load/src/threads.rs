//! Endless loads of busy threads, each of which shows one behaviour of a scheduler.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use anyhow::Result;
use rustix::thread::futex;

use crate::{
    on_threads,
    progress::{Entry, Log, now},
    work::compute,
};

/// The standard library's has a lock, whose own contention would be part of the figure.
#[derive(Default)]
pub struct Barrier {
    arrived: AtomicU32,
    round: AtomicU32,
}

impl Barrier {
    /// Only one that `yields` works between processes.
    pub fn wait(&self, threads: u32, yields: bool) -> Result<()> {
        let round = self.round.load(SeqCst);
        if self.arrived.fetch_add(1, SeqCst) + 1 == threads {
            self.arrived.store(0, SeqCst);
            self.round.fetch_add(1, SeqCst);
            if !yields {
                futex::wake(&self.round, futex::Flags::PRIVATE, threads)?;
            }
        }
        while self.round.load(SeqCst) == round {
            if yields {
                thread::yield_now();
            } else {
                // An error only means that the round is over already.
                let _ = futex::wait(&self.round, futex::Flags::PRIVATE, round, None);
            }
        }
        Ok(())
    }
}

/// A unit is one round, in which every thread does `work` and then waits for the others.
pub fn meet_at_barrier(threads: u32, work: Duration, yields: bool) -> Result<()> {
    let (barrier, log) = (Barrier::default(), Log::open()?);
    let round = || {
        compute(work);
        barrier.wait(threads, yields)
    };
    let thread = |index| match index {
        0 => log.repeat(10, round),
        _ => loop {
            round()?;
        },
    };
    on_threads(threads as usize, thread).map(drop)
}

/// Logs each gap in which a thread did not run or, with `together`, in which none of them did.
pub fn log_gaps(threads: usize, together: bool) -> Result<()> {
    const STEP: Duration = Duration::from_micros(20);
    const SHORTEST_GAP: Duration = Duration::from_micros(500);
    let log = Log::open()?;
    let clocks: Vec<_> = (0..threads).map(|_| AtomicU64::new(now().as_nanos() as u64)).collect();
    let thread = |index: usize| -> Result<()> {
        let last_ran = &clocks[if together { 0 } else { index }];
        loop {
            compute(STEP);
            let time = now();
            let before = Duration::from_nanos(last_ran.fetch_max(time.as_nanos() as u64, SeqCst));
            if time.saturating_sub(before) > SHORTEST_GAP {
                log.write(Entry {
                    ended: time,
                    taken: time - before,
                    units: 1,
                    ..Default::default()
                })?;
            }
        }
    };
    on_threads(threads, thread).map(drop)
}
